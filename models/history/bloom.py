"""A set of fixed size that never forgets."""

from collections.abc import Iterator
from hashlib import blake2b

SIZE_BYTES = 8192
HASHES = 4


class BloomFilter:
    """A Bloom filter. Holding 6,000 names, it mistakes 1% of the others for one of them."""

    __slots__ = ("bits",)

    def __init__(self, bits: bytes | bytearray = b"") -> None:
        self.bits = bytearray(bits)  # most users never need it, so it starts with no size

    def add(self, name: str) -> None:
        self.bits = self.bits or bytearray(SIZE_BYTES)
        for byte, mask in _positions(name):
            self.bits[byte] |= mask

    def __contains__(self, name: str) -> bool:
        return bool(self.bits) and all(self.bits[byte] & mask for byte, mask in _positions(name))


def _positions(name: str) -> Iterator[tuple[int, int]]:
    digest = int.from_bytes(blake2b(name.encode(), digest_size=8).digest())
    for _ in range(HASHES):
        digest, bit = divmod(digest, 8 * SIZE_BYTES)
        yield bit >> 3, 1 << (bit & 7)
