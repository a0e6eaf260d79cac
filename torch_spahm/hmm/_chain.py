"""Exact inference on Markov chains: forward-backward and Viterbi.

The loops over time are in NumPy, whose small operations cost a fraction of PyTorch's.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# With these floors no message underflows. A floored frame is still 1e-30 times less likely than
# leaving its state and coming back, so the second floor changes no result.
LEAST_TRANSITION = 1e-50
_LEAST_LOG_RATIO = -300.0


class Timeline:
    """Where each frame lies, for sequences of these lengths that are stacked into T rows.

    Attributes:
        firsts: The row of each sequence's first frame.
        laters: All other rows.
        sweeps: (2, T) the rows in the order in which the forward and the backward pass visit
            them: step by step, with the longer sequences first in each step.
        steps: Each step's start and stop in `sweeps`.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        sizes = np.asarray(lengths)
        self.firsts = sizes.cumsum() - sizes
        first, size = np.repeat(self.firsts, sizes), np.repeat(sizes, sizes)
        time = np.arange(len(first)) - first
        self.laters = np.flatnonzero(time)
        forward = np.lexsort((-size, time))
        self.sweeps = np.stack([forward, (first + size - 1 - time)[forward]])
        self.steps = list(pairwise([0, *np.bincount(time).cumsum().tolist()]))


class Marginals(NamedTuple):
    """A distribution over paths.

    Attributes:
        states: (T, K) each frame's probability of each state.
        transitions: (K + 1, K) expected counts. The last row counts the sequences' first states.
        log_normalizer: The log of all paths' summed weight.
    """

    states: np.ndarray
    transitions: np.ndarray
    log_normalizer: float


def forward_backward(weights: np.ndarray, log_emissions: np.ndarray, time: Timeline) -> Marginals:
    """Sum over the paths of all sequences at once.

    Args:
        weights: (K + 1, K) transition weights, and in the last row those of the first state.
            Rows need not sum to 1.
        log_emissions: (T, K).
        time: The sequences' lengths.
    """
    weights = np.maximum(weights, LEAST_TRANSITION)
    moves, start = weights[:-1], weights[-1]
    peaks = log_emissions.max(1, keepdims=True)
    emissions = np.exp(np.maximum(log_emissions - peaks, _LEAST_LOG_RATIO))

    # The backward pass is a forward pass over reversed time, so one loop runs both.
    messages, both_ways = emissions[time.sweeps], np.stack([moves, moves.T])
    predicted = np.stack([start, np.ones_like(start)])[:, None]
    for begin, end in time.steps:
        message = messages[:, begin:end]
        message *= predicted[:, : end - begin]
        message /= np.add.reduce(message, axis=2, keepdims=True)
        predicted = message @ both_ways
    forward, backward = np.empty_like(messages)
    forward[time.sweeps[0]], backward[time.sweeps[1]] = messages

    before = np.empty_like(forward)
    before[time.firsts], before[time.laters] = start, forward[time.laters - 1] @ moves
    backward /= (before * backward).sum(1, keepdims=True)
    states = before * backward
    pairs = moves * (forward[time.laters - 1].T @ backward[time.laters])
    log_normalizer = np.log((before * emissions).sum(1)).sum() + peaks.sum()
    return Marginals(states, np.vstack([pairs, states[time.firsts].sum(0)]), float(log_normalizer))


def viterbi(weights: np.ndarray, log_emissions: np.ndarray) -> np.ndarray:
    """Return one sequence's heaviest path, (T,). The arguments are those of `forward_backward`."""
    log_weights = np.log(np.maximum(weights, LEAST_TRANSITION))
    origins = np.zeros(log_emissions.shape, dtype=np.int64)
    best = log_weights[-1] + log_emissions[0]
    for step in range(1, len(log_emissions)):
        arrivals = (best - best.max())[:, None] + log_weights[:-1]
        origins[step] = arrivals.argmax(0)
        best = arrivals.max(0) + log_emissions[step]
    path = np.full(len(log_emissions), best.argmax())
    for step in range(len(path) - 1, 0, -1):
        path[step - 1] = origins[step, path[step]]
    return path
