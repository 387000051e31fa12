"""What HGARN remembers of a user. It can always be rebuilt from their history."""

from dataclasses import dataclass, field

import msgspec
import numpy as np

from roamcast.models.history.history import PlainSpot
from roamcast.models.tables import Array
from roamcast.state.checksum import add_crc
from roamcast.state.migrations import read_value


@dataclass(slots=True)
class HgarnUserState:
    model: str  # the id of the one that made it
    state: Array  # of both LSTMs: [4, hidden]
    window: Array  # the latest visits: [W, 4]
    answered: list[tuple[int, int]] = field(default_factory=list)  # the last starts and numbers
    been: set[int] = field(default_factory=set)  # to these of the model's locations
    # The places in the window, by key: their number there, and the spot where this user has them.
    spots: dict[int, tuple[int, PlainSpot]] = field(default_factory=dict)

    @property
    def visits(self) -> int:
        return self.answered[-1][1]


_decode = msgspec.msgpack.Decoder(
    tuple[
        str, bytearray, bytearray, list[tuple[int, int]], set[int], dict[int, tuple[int, PlainSpot]]
    ]
).decode


def encode_user_state(m: HgarnUserState) -> bytes:
    arrays = m.state.astype("<f4").tobytes(), m.window.astype("<i4").tobytes()
    return add_crc(msgspec.msgpack.encode((m.model, *arrays, m.answered, m.been, m.spots)))


def decode_user_state(data: bytes) -> HgarnUserState:
    model, state, window, answered, been, spots = _decode(read_value("hgarn user state", data))
    arrays = np.frombuffer(state, "<f4").reshape(4, -1), np.frombuffer(window, "<i4").reshape(-1, 4)
    return HgarnUserState(model, *arrays, answered, been, spots)
