"""What HGARN remembers of a user, format 1. It can always be rebuilt from their history."""

from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec
import numpy as np

from roamcast.models.arrays import Array

Spot: TypeAlias = tuple[str, float, float]  # name, latitude and longitude


@dataclass(slots=True)
class Memory:
    model: str  # the id of the one that made it
    state: Array  # of both LSTMs: [4, hidden]
    window: Array  # the latest visits: [W, 4]
    visits: int = 0
    starts_ms: list[int] = field(default_factory=list)  # of the last few, to know them if resent
    been: set[int] = field(default_factory=set)  # to these of the model's locations
    # The places in the window that the model does not know: by key, their number and spot.
    strays: dict[int, tuple[int, Spot]] = field(default_factory=dict)


_decode = msgspec.msgpack.Decoder(
    tuple[str, bytearray, bytearray, int, list[int], set[int], dict[int, tuple[int, Spot]]]
).decode


def encode(m: Memory) -> bytes:
    arrays = m.state.astype("<f4").tobytes(), m.window.astype("<i4").tobytes()
    return msgspec.msgpack.encode((m.model, *arrays, m.visits, m.starts_ms, m.been, m.strays))


def decode(data: bytes) -> Memory:
    model, state, window, visits, starts_ms, been, strays = _decode(data)
    arrays = np.frombuffer(state, "<f4").reshape(4, -1), np.frombuffer(window, "<i4").reshape(-1, 4)
    return Memory(model, *arrays, visits, starts_ms, been, strays)
