"""The state that HGARN keeps for each user. It can always be rebuilt from their history."""

from dataclasses import dataclass, field

import msgspec
import numpy as np

from roamcast.models.history.history import PlainSpot
from roamcast.models.tables import Array
from roamcast.state.checksum import add_crc
from roamcast.state.migrations import read_value


@dataclass(slots=True)
class HgarnUserState:
    """Holds what HGARN needs to take in a user's next visit without rereading the earlier ones."""

    model: str  # The id of the trained model that made this state.
    state: Array  # The hidden and cell states of both LSTMs, with shape [4, hidden].
    window: Array  # The user's latest visits as the network reads them, with shape [window, 4].
    # The start time and number of each of the latest visits, by which a resend is recognised.
    answered: list[tuple[int, int]] = field(default_factory=list)
    been: set[int] = field(default_factory=set)  # The model's locations that the user has visited.
    # For the key of each place in the window, its number in the window and the name and position
    # that it has for this user.
    spots: dict[int, tuple[int, PlainSpot]] = field(default_factory=dict)
    revision: int = 0  # The revision of the user's history that this state is of.
    # If the latest visit is only presumed, this is the encoded state from before it.
    before: bytes = b""

    @property
    def visits(self) -> int:
        """The number of the user's latest visit that this state includes."""
        return self.answered[-1][1]


_decode = msgspec.msgpack.Decoder(
    tuple[
        str,
        bytearray,
        bytearray,
        list[tuple[int, int]],
        set[int],
        dict[int, tuple[int, PlainSpot]],
        int,
        bytes,
    ]
).decode


def encode_user_state(user: HgarnUserState) -> bytes:
    """Encode a user's HGARN state as one stored value."""
    arrays = user.state.astype("<f4").tobytes(), user.window.astype("<i4").tobytes()
    rest = user.answered, user.been, user.spots, user.revision, user.before
    return add_crc(msgspec.msgpack.encode((user.model, *arrays, *rest)))


def decode_user_state(data: bytes) -> HgarnUserState:
    """Decode a stored HGARN user state, migrating it first if it is in an older format."""
    stored = _decode(read_value("hgarn user state", data))
    model, state, window, answered, been, spots, revision, before = stored
    arrays = np.frombuffer(state, "<f4").reshape(4, -1), np.frombuffer(window, "<i4").reshape(-1, 4)
    return HgarnUserState(model, *arrays, answered, been, spots, revision, before)
