"""A Bloom filter, which remembers in a fixed space the places that a history has dropped."""

from collections.abc import Iterator
from hashlib import blake2b

SIZE_BYTES = 8192
HASHES = 4


class BloomFilter:
    """A set of names that never loses one, but may claim to hold a name that was not added.

    When it holds 6,000 names, it mistakes 1% of all other names for one of them.
    """

    __slots__ = ("bits",)

    def __init__(self, bits: bytes | bytearray = b"") -> None:
        self.bits = bytearray(bits)  # Most users never need the filter, so it starts with no bytes.

    def add(self, name: str) -> None:
        """Add a name, and allocate the filter's bytes if it is the first."""
        self.bits = self.bits or bytearray(SIZE_BYTES)
        for byte, mask in _positions(name):
            self.bits[byte] |= mask

    def __contains__(self, name: str) -> bool:
        return bool(self.bits) and all(self.bits[byte] & mask for byte, mask in _positions(name))


def _positions(name: str) -> Iterator[tuple[int, int]]:
    """Yield the byte index and the bit mask of each bit that stands for a name."""
    digest = int.from_bytes(blake2b(name.encode(), digest_size=8).digest())
    for _ in range(HASHES):
        digest, bit = divmod(digest, 8 * SIZE_BYTES)
        yield bit >> 3, 1 << (bit & 7)
