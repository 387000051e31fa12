"""A checksum on each stored value. Compiled loops trust their indices, so damage must not pass."""

from zlib import crc32

from roamcast.models.errors import RoamcastError


class CorruptState(RoamcastError):
    def __init__(self) -> None:
        super().__init__(
            "a stored value is damaged: restore a backup; or, in Redis, delete the namespace's "
            "`format` key and run `roamcast rebuild`"
        )


def add_crc(data: bytes) -> bytes:
    return data + crc32(data, 1).to_bytes(4, "little")


def verify_crc(sealed: bytes) -> bytes:
    data = sealed[:-4]
    if crc32(data, 1).to_bytes(4, "little") != sealed[-4:]:
        raise CorruptState
    return data
