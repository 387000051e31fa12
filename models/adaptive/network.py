"""A small network that scores each of several options, and learns one example at a time.

An option is something that may happen, such as a move to one place, described by a row of
features. A feature is an amount of zero or more, in a unit that makes 1 a small amount. The
network passes the features through one hidden layer, and through a linear shortcut beside it.

The network reads a feature x as about log2(1 + x) / 4 - 0.5, so 0 is read as -0.5. That is why a
yes-or-no feature is multiplied by one less than a power of two: 7 is read as 0.25, 15 as 0.5 and
255 as 1.5. The feature `constant` is set to 63, which is read as 1 and so gives the network its
biases. Other multipliers bring a feature's usual values into the same range.
"""

import math
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from roamcast.models.jit import f32, jit_inline, jit_inline_ir, jit_inner
from roamcast.models.tables import Array, argmax

HIDDEN = 24  # The number of units in the hidden layer.
RATE = 0.04  # The learning rate of an untrained network.
SLOWING_STEPS = 1000  # The learning rate is divided by sqrt(1 + steps / SLOWING_STEPS).
AVERAGED_SHARE = 1 / 8  # The averaged weights reflect about this share of the steps so far.
AVERAGE_EVERY = 16  # The number of training steps between two updates of the averaged weights.
# After this many steps a network has settled. Its gradient is then whitened: shortened along the
# directions in which features rise and fall together, and lengthened along the others. It learns
# more from each move that way.
SETTLED_STEPS = 30_000
MAX_STEPS = 1_000_000  # Steps are counted no further than this, so a network never stops adapting.
MAX_GRADIENT = 20.0  # A longer gradient is scaled down to this length.
# The multiples of this number spread evenly between 0 and 1, and keep step with no routine. They
# choose the examples to learn from.
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

# A network is an array with these two rows of weights. Training examples come in the order in
# which visits end, so the latest weights lean towards the current time of day. Forecasts therefore
# use the averaged weights. The last column is not a weight: it counts the training steps.
LATEST, AVERAGE = 0, 1
_ONE_BITS = 127 << 23  # The bits of 1.0 as a 32-bit float.


def feature_dtype(**definitions: str) -> np.dtype[Any]:
    """Return the dtype of an option: `constant`, then a 32-bit float for each keyword, in order.

    Each keyword names a feature. Its value defines the feature for the reader, and is not used.
    Stored weights depend on the order of the features.
    """
    return np.dtype([(name, "f4") for name in ("constant", *definitions)], align=True)


def untrained(option: np.dtype[Any], rng: np.random.Generator) -> Array:
    """Return a network with random weights, for options of the dtype `option`."""
    inputs = option.itemsize // 4
    layers = [
        rng.normal(0, inputs**-0.5, inputs * HIDDEN),
        rng.normal(0, 0.1, HIDDEN),
        np.zeros(inputs + 1),
    ]
    weights = np.concatenate(layers)
    return np.array([weights, weights], np.float32)


@cache
def shipped(package: str, name: str) -> dict[str, Array]:
    """Return the arrays in one of a package's files by name. Do not change them."""
    with files(package).joinpath(name).open("rb") as file:
        return dict(np.load(file))


def restored(stored: Sequence[bytearray], like: Sequence[Array]) -> tuple[Array, ...]:
    """Return networks from their stored bytes, which must be of the sizes of `like`."""
    # Compiled loops trust their indices, so weights for other features must not reach them.
    if list(map(len, stored)) != [network.nbytes for network in like]:
        raise ValueError("the stored weights are for other features")
    return tuple(np.frombuffer(network, "<f4").reshape(2, -1) for network in stored)


def steps_of(network: Array) -> float:
    """Return how many training steps a network has taken, up to about `MAX_STEPS`."""
    return float(network.item(LATEST, -1))


class ForwardPass(NamedTuple):
    """Holds the scores of some options, and the values that a training step needs with them."""

    inputs: Array  # The log-scaled features, with a row for each option.
    hidden: Array  # The hidden layer's values, with negative ones set to zero.
    scores: Array


@jit_inner
def _layers(flat: Array, inputs: int) -> tuple[Array, Array, Array]:
    """Split a row of weights into views of the hidden layer, the output layer and the shortcut."""
    a, b = inputs * HIDDEN, (inputs + 1) * HIDDEN
    return flat[:a].reshape(inputs, HIDDEN), flat[a:b], flat[b:-1]


@jit_inner
def score(weights: Array, features: Array) -> ForwardPass:
    """Score some options with one row of a network's weights.

    `features` is the options' array, viewed as 32-bit floats. It is overwritten with their
    log-scaled values, so do not use it again.
    """
    width = (len(weights) - 1 - HIDDEN) // (HIDDEN + 1)
    for i in range(0, len(features), width):
        features[i] = 63  # The feature `constant` becomes 1 when it is log-scaled below.
    for i in range(len(features)):
        # Read as an integer, a float's bits approximate its logarithm, at far less cost.
        bits = np.float32(features[i] + f32(1)).view(np.int32)
        features[i] = f32(np.int32(bits - _ONE_BITS)) * f32(2.0**-25) - f32(0.5)
    inputs = features.reshape(len(features) // width, width)
    first, last, shortcut = _layers(weights, width)
    hidden = inputs @ first
    units = hidden.reshape(hidden.size)
    for i in range(len(units)):
        units[i] = units[i] if units[i] > 0 else f32(0)
    scores, direct = hidden @ last, inputs @ shortcut
    for i in range(len(scores)):
        scores[i] += direct[i]
    return ForwardPass(inputs, hidden, scores)


@jit_inner
def train_step(network: Array, whitening: Array, scored: ForwardPass, errors: Array) -> None:
    """Take one step of gradient descent, which changes `network` in place.

    `errors` holds the gradient of the loss with respect to each score in `scored`. `whitening` is
    the matrix for this network that `scripts/whiten.py` made, or is empty.
    """
    inputs, hidden, _ = scored
    weights, average = network[LATEST], network[AVERAGE]
    if weights[-1] > SETTLED_STEPS and len(whitening):
        inputs = inputs @ whitening
    last = _layers(weights, inputs.shape[1])[1]
    gradient = np.zeros(len(weights), np.float32)
    d_first, d_last, d_shortcut = _layers(gradient, inputs.shape[1])
    d_hidden = np.zeros(hidden.shape, np.float32)
    for i in range(len(errors)):
        error = errors[i]
        for j in range(len(last)):
            d_last[j] += error * hidden[i, j]
            d_hidden[i, j] = error * last[j] * f32(hidden[i, j] > 0)
        for j in range(len(d_shortcut)):
            d_shortcut[j] += error * inputs[i, j]
    np.dot(inputs.T, d_hidden, d_first)

    weights[-1] += 1 if weights[-1] < MAX_STEPS else 1 - AVERAGE_EVERY
    steps, length = weights[-1], math.sqrt(gradient @ gradient)
    rate = f32(RATE / math.sqrt(1 + steps / SLOWING_STEPS) / max(1.0, length / MAX_GRADIENT))
    for i in range(len(weights)):
        weights[i] -= rate * gradient[i]
    if steps % AVERAGE_EVERY == 0:
        pull = f32(min(AVERAGE_EVERY / (AVERAGED_SHARE * steps), 1.0))
        for i in range(len(weights)):
            average[i] += pull * (weights[i] - average[i])


@jit_inline
def sigmoid(log_odds: float) -> float:
    """Turn log-odds into a probability."""
    return 1 / (1 + math.exp(-log_odds))


@jit_inner
def softmax(scores: Array) -> Array:
    """Turn scores into probabilities that sum to 1."""
    p, highest, total = np.zeros(len(scores), np.float32), scores[argmax(scores)], f32(0)
    for i in range(len(p)):
        p[i] = math.exp(max(scores[i] - highest, f32(-30)))
        total += p[i]
    for i in range(len(p)):
        p[i] /= total
    return p


@jit_inline
def position_of(rows: Array, row: int) -> int:
    """Return the index of `row` in `rows`, or else that of the catch-all option after them."""
    at = 0
    while at < len(rows) and rows[at] != row:
        at += 1
    return at


@jit_inline_ir
def train_on_choice(network: Array, whitening: Array, scored: ForwardPass, chosen: int) -> None:
    """Take a training step towards the option at index `chosen`, the one that came true."""
    errors = softmax(scored.scores)
    errors[chosen] -= 1
    train_step(network, whitening, scored, errors)
