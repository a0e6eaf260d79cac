"""Exact inference on Markov chains. The loops over time are compiled.

`weights`, (K + 1, K), are those of the transitions, and in the last row those of the first state.
Rows need not sum to 1. `log_emissions` are (T, K).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_spahm._compiled import compiled

# With these floors no message underflows. A floored frame is still 1e-30 times less likely than
# leaving its state and coming back, so the second floor changes no result.
LEAST_TRANSITION = 1e-50
_LEAST_LOG_RATIO = -300.0


class Timeline:
    """Where each frame lies, for sequences of these lengths that are stacked into T rows.

    Attributes:
        firsts: The row of each sequence's first frame.
        laters: All other rows.
        spans: Each sequence's rows.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        ends = np.cumsum(lengths)
        self.firsts = ends - lengths
        self.laters = np.delete(np.arange(ends[-1]), self.firsts)
        self.spans = [slice(*span) for span in zip(self.firsts, ends, strict=True)]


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
    """Sum over the paths of all sequences."""
    log_emissions = np.ascontiguousarray(log_emissions)
    states, counts, total = np.empty_like(log_emissions), np.zeros(weights.shape), 0.0
    for span in time.spans:
        states[span], log_normalizer = forward(weights, log_emissions[span])
        _smooth(weights, states[span], counts)
        total += log_normalizer
    return Marginals(states, counts, total)


def forward(weights: np.ndarray, log_emissions: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each state's probability given the frames so far, (T, K), and the log normaliser."""
    return _forward(np.ascontiguousarray(weights), np.ascontiguousarray(log_emissions))


@compiled(fastmath=True, error_model="numpy")
def _forward(weights: np.ndarray, log_emissions: np.ndarray) -> tuple[np.ndarray, float]:
    length, size = log_emissions.shape
    weights, filtered = np.maximum(weights, LEAST_TRANSITION), np.empty((length, size))
    predicted, log_normalizer = weights[-1].copy(), 0.0
    for t in range(length):
        peak, total = log_emissions[t, 0], 0.0
        for k in range(size):
            peak = max(peak, log_emissions[t, k])
        for k in range(size):
            filtered[t, k] = predicted[k] * np.exp(
                max(log_emissions[t, k] - peak, _LEAST_LOG_RATIO)
            )
            total += filtered[t, k]
            predicted[k] = 0
        log_normalizer += peak + np.log(total)
        for k in range(size):
            share = filtered[t, k] = filtered[t, k] / total
            for after in range(size):
                predicted[after] += share * weights[k, after]
    return filtered, log_normalizer


@compiled(error_model="numpy")
def _smooth(weights: np.ndarray, states: np.ndarray, counts: np.ndarray) -> None:
    """Turn filtered `states` into smoothed ones, and add the expected transitions to `counts`."""
    size = states.shape[1]
    ratios = np.empty(size)
    for t in range(len(states) - 2, -1, -1):
        for after in range(size):
            predicted = 0.0
            for k in range(size):
                predicted += states[t, k] * max(weights[k, after], LEAST_TRANSITION)
            ratios[after] = states[t + 1, after] / predicted
        for k in range(size):
            filtered, states[t, k] = states[t, k], 0.0
            for after in range(size):
                pair = filtered * max(weights[k, after], LEAST_TRANSITION) * ratios[after]
                counts[k, after] += pair
                states[t, k] += pair
    for k in range(size):
        counts[size, k] += states[0, k]


@compiled(error_model="numpy")
def sample_path(weights: np.ndarray, filtered: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Draw a path, (T,), backwards from what `forward` gave, with one uniform number a frame."""
    path, sums = np.empty(len(filtered), np.int64), np.empty(filtered.shape[1])
    for t in range(len(path) - 1, -1, -1):
        total = 0.0
        for k in range(len(sums)):
            onward = max(weights[k, path[t + 1]], LEAST_TRANSITION) if t + 1 < len(path) else 1.0
            total += filtered[t, k] * onward
            sums[k] = total
        path[t] = np.searchsorted(sums, (1 - uniforms[t]) * total)
    return path


@compiled()
def viterbi(weights: np.ndarray, log_emissions: np.ndarray) -> np.ndarray:
    """Return one sequence's heaviest path, (T,)."""
    log_weights = np.log(np.maximum(weights, LEAST_TRANSITION))
    origins = np.zeros(log_emissions.shape, np.int64)
    best = log_weights[-1] + log_emissions[0]
    for t in range(1, len(log_emissions)):
        before, best = best - best.max(), np.full(len(best), -np.inf)
        for k in range(len(best)):
            for after in range(len(best)):
                if before[k] + log_weights[k, after] > best[after]:
                    best[after], origins[t, after] = before[k] + log_weights[k, after], k
        best += log_emissions[t]
    path = np.full(len(log_emissions), best.argmax())
    for t in range(len(path) - 1, 0, -1):
        path[t - 1] = origins[t, path[t]]
    return path
