"""Turning published records into JSON and back, and converting the times in them."""

from datetime import UTC, datetime
from functools import lru_cache

import msgspec

from roamcast.models.units import SECOND_MS
from roamcast.stream.messages.schema import Correction, Enroute, Forecast, Visit

_encoder = msgspec.json.Encoder()

encode = _encoder.encode  # One record as JSON.
encode_lines = _encoder.encode_lines  # Any number of records as JSON lines.
decode_forecast = msgspec.json.Decoder(Forecast).decode
decode_enroute = msgspec.json.Decoder(Enroute).decode
decode_correction = msgspec.json.Decoder(Correction).decode
decode_visit = msgspec.json.Decoder(Visit).decode


@lru_cache(maxsize=8)  # The records of one visit mostly share their times.
def to_datetime(time_ms: int) -> datetime:
    """Return epoch milliseconds as a time in UTC."""
    return datetime.fromtimestamp(time_ms / SECOND_MS, UTC)


def to_epoch_ms(time: datetime) -> int:
    """Return a time as epoch milliseconds."""
    return round(time.timestamp() * SECOND_MS)
