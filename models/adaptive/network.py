"""A small network that gives each of some options a score, and learns one example at a time.

An option is a record of evidence: amounts of zero or more, in units that make 1 a small amount.
The network reads their logarithms, through one hidden layer and a linear shortcut.
"""

from typing import Any, NamedTuple

import numpy as np

from roamcast.models.jit import f32, jit_fastmath, jit_inline, jit_inline_ir
from roamcast.models.tables import Array

HIDDEN = 24
RATE = 0.04
SETTLING_STEPS = 1000  # the rate falls with the square root of the steps, counted in these
AVERAGED_SHARE = 1 / 8  # of the steps so far
AVERAGE_EVERY = 16
MAX_STEPS = 1_000_000  # it counts no further, and so never stops adapting
MAX_GRADIENT = 20.0

# A network's two rows. Its lessons come in the order in which visits end, so the latest weights
# lean towards the hour that it is now; forecasts use their average. The last column counts steps.
LATEST, AVERAGE = 0, 1
_ONE_BITS = 127 << 23


def feature_dtype(names: str) -> np.dtype[Any]:
    return np.dtype([(name, "f4") for name in ("constant", *names.split())])


def untrained(option: np.dtype[Any], rng: np.random.Generator) -> Array:
    inputs = option.itemsize // 4
    layers = [
        rng.normal(0, inputs**-0.5, inputs * HIDDEN),
        rng.normal(0, 0.1, HIDDEN),
        np.zeros(inputs + 1),
    ]
    weights = np.concatenate(layers)
    return np.array([weights, weights], np.float32)


class ForwardPass(NamedTuple):
    """Scores, and what learning from them needs."""

    inputs: Array
    hidden: Array  # before it is rectified
    scores: Array


@jit_inline
def _layers(flat: Array, inputs: int) -> tuple[Array, Array, Array]:
    a, b = inputs * HIDDEN, (inputs + 1) * HIDDEN
    return flat[:a].reshape(inputs, HIDDEN), flat[a:b], flat[b:-1]


@jit_inline_ir
def score(weights: Array, options: Array) -> ForwardPass:
    """It uses `options` up."""
    return _score(weights, options.view(np.float32), len(options))


@jit_fastmath
def _score(weights: Array, x: Array, n: int) -> ForwardPass:
    inputs = x.reshape(n, -1)
    for i in range(n):
        inputs[i, 0] = 63  # the constant
    for i in range(len(x)):
        # A float's bits are its logarithm, near enough, and far cheaper.
        bits = np.float32(x[i] + f32(1)).view(np.int32)
        x[i] = f32(np.int32(bits - _ONE_BITS)) * f32(2.0**-25) - f32(0.5)
    first, last, shortcut = _layers(weights, inputs.shape[1])
    hidden = inputs @ first
    scores = np.empty(n, np.float32)
    for i in range(n):
        total = f32(0)
        for j in range(HIDDEN):
            total += max(hidden[i, j], f32(0)) * last[j]
        for j in range(len(shortcut)):
            total += inputs[i, j] * shortcut[j]
        scores[i] = total
    return ForwardPass(inputs, hidden, scores)


@jit_fastmath
def train_step(network: Array, scored: ForwardPass, errors: Array) -> None:
    """One step of gradient descent, given the loss's gradient for each score."""
    inputs, hidden, _ = scored
    weights, average = network[LATEST], network[AVERAGE]
    last = _layers(weights, inputs.shape[1])[1]
    gradient = np.zeros(len(weights), np.float32)
    d_first, d_last, d_shortcut = _layers(gradient, inputs.shape[1])
    d_hidden = np.empty_like(hidden)
    for i in range(len(errors)):
        for j in range(HIDDEN):
            active = errors[i] * f32(hidden[i, j] > 0)
            d_last[j] += active * hidden[i, j]
            d_hidden[i, j] = active * last[j]
        for j in range(len(d_shortcut)):
            d_shortcut[j] += errors[i] * inputs[i, j]
    np.dot(inputs.T, d_hidden, d_first)

    weights[-1] += 1 if weights[-1] < MAX_STEPS else 1 - AVERAGE_EVERY
    steps, length = weights[-1], np.sqrt(gradient @ gradient)
    rate = f32(RATE / np.sqrt(1 + steps / SETTLING_STEPS) / max(1, length / MAX_GRADIENT))
    for i in range(len(weights)):
        weights[i] -= rate * gradient[i]
    if steps % AVERAGE_EVERY == 0:
        pull = f32(min(AVERAGE_EVERY / (AVERAGED_SHARE * steps), 1))
        for i in range(len(weights)):
            average[i] += pull * (weights[i] - average[i])


@jit_fastmath
def softmax(scores: Array) -> Array:
    # With two arrays in the loop, the order of the sum would depend on their addresses.
    p = scores.copy()
    highest, total = scores.max(), f32(0)
    for i in range(len(p)):
        p[i] = np.exp(max(p[i] - highest, f32(-30)))
        total += p[i]
    p /= total
    return p


@jit_inline_ir
def train_on_choice(network: Array, scored: ForwardPass, chosen: int) -> None:
    """Learn that one of the options came true."""
    errors = softmax(scored.scores)
    errors[chosen] -= 1
    train_step(network, scored, errors)
