"""The base of the parts of `adaptive` that run beside any model, and answer their own questions."""

from collections.abc import Callable
from typing import Any, ClassVar

import msgspec
import numpy as np

from roamcast.models.adaptive.network import restored, shipped
from roamcast.models.base import Model
from roamcast.models.tables import Array

STARTING_WEIGHTS = "start.npz"


class SharedNetworks(Model):
    """Holds some networks that all users share, and stores them as a model's state.

    They read only one user's history at a time, and their features are distances, times and counts.
    So neither an answer nor the weights can show one user's places or routes to another.

    Attributes:
        name: It has a slash, so that no class has it, and thus no other model's state.
        package: The package that holds the starting weights.
        networks: The named tuple that holds an array for each network.
    """

    uses_crowd = False
    package: ClassVar[str]
    networks: ClassVar[Callable[..., Any]]

    def __init__(self, weights: tuple[Array, ...] | None = None) -> None:
        """Start from `weights`, which it trains in place, or else from the shipped ones."""
        self.weights = tuple(weights or map(np.copy, self._starting_weights()))
        # These networks' gradients are never whitened, so their matrices are empty.
        self.whitening = type(self).networks(*(np.empty((0, 0), np.float32) for _ in self.weights))

    def dump(self) -> bytes:
        """Return each network's weights as little-endian floats."""
        return msgspec.msgpack.encode([network.data for network in self.weights])

    def load(self, data: bytes, version: int) -> None:
        """Replace all weights with those that `dump` returned."""
        stored = msgspec.msgpack.decode(data, type=list[bytearray])
        self.weights = restored(stored, self._starting_weights())

    def _starting_weights(self) -> Any:
        return type(self).networks(**shipped(self.package, STARTING_WEIGHTS))
