"""The CRC-32 at the end of each stored value, which also says what format the value is in.

Compiled loops trust their indices, so a damaged value must not get through. Each format starts
the checksum from a seed of its own. No two seeds give the same data the same checksum, so the one
that matches tells the value's format.
"""

from zlib import crc32

from roamcast.models.errors import RoamcastError
from roamcast.state.formats import FORMAT

CRC_BYTES = 4
# Seeds that differed in a few bits would let as few flipped bits pass for another format. Later
# formats are among them, so that their values are refused by name and not taken for damaged ones.
_SEEDS = {1: 1} | {n: crc32(b"roamcast format %d" % n) for n in range(2, FORMAT + 16)}
_CURRENT_FIRST = sorted(_SEEDS.items(), key=lambda item: item[0] != FORMAT)


class CorruptState(RoamcastError):
    """Reports that a stored value does not match its checksum."""

    def __init__(self) -> None:
        super().__init__(
            "a stored value is damaged: restore a backup; or, in Redis, delete the namespace's "
            "`format` key and run `roamcast rebuild`"
        )


def add_crc(data: bytes) -> bytes:
    """Return data of the current format with its checksum, ready to be stored."""
    return data + crc32(data, _SEEDS[FORMAT]).to_bytes(CRC_BYTES, "little")


def verify_crc(value: bytes) -> tuple[int, bytes]:
    """Return a stored value's format and its data, or raise `CorruptState`."""
    data, crc = value[:-CRC_BYTES], value[-CRC_BYTES:]
    for version, seed in _CURRENT_FIRST:
        if crc32(data, seed).to_bytes(CRC_BYTES, "little") == crc:
            return version, data
    raise CorruptState
