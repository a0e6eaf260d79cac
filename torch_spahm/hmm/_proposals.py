"""Labellings to climb from: the starts, and the moves that coordinate ascent cannot make.

Each is a (T, K) matrix of weights. A move yields its most promising proposals first.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from sklearn.cluster import kmeans_plusplus
from sklearn.metrics import pairwise_distances_argmin

from torch_spahm.hmm._inference import Fit
from torch_spahm.hmm._windows import Windows

_PROPOSALS = 4
_LONGEST_RUNS = 40


def start_from_stretches(data: Windows, count: int, rng: np.random.Generator) -> np.ndarray:
    """Give each state one stretch of time. This finds states that differ only in dynamics."""
    edges = np.linspace(0, len(data), count + 1).astype(int)
    states = np.zeros((len(data), count))
    for state, (low, high) in enumerate(pairwise(edges)):
        length = rng.integers(1, 3) * data.rows.shape[1] + 10
        begin = rng.integers(low, high)
        states[begin : begin + length, state] = 1
    return states / states.sum(1, keepdims=True).clip(1)


def start_from_clusters(data: Windows, count: int, rng: np.random.Generator) -> np.ndarray:
    """Give each state the frames near one centre. This finds brief states and rare ones."""
    centres, _ = kmeans_plusplus(data.rows, count, random_state=rng.integers(2**31))
    return np.eye(count)[pairwise_distances_argmin(data.rows, centres)]


def merges(fit: Fit) -> Iterator[np.ndarray]:
    """Join two states whose frames are best explained together."""
    alone = fit.emissions.log_evidence(fit.scatter)
    gains = np.full((len(alone), len(alone)), -np.inf)
    for state in range(1, len(alone)):
        together = fit.emissions.log_evidence(fit.scatter[:state] + fit.scatter[state])
        gains[state, :state] = together - alone[:state] - alone[state]
    for batch in _batches(gains, np.arange(len(gains)), singles=_PROPOSALS):
        states = fit.states.copy()
        for gone, kept in batch:
            states[:, kept] += states[:, gone]
            states[:, gone] = 0
        yield states


def deletions(fit: Fit) -> Iterator[np.ndarray]:
    """Drop a small state, and let the others share out its frames."""
    if len(fit.sizes) > 1:
        for state in np.argsort(fit.sizes)[:_PROPOSALS]:
            yield np.delete(fit.states, state, axis=1)


def transfers(fit: Fit, max_states: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Hand a stretch of one state's frames to another state, or to a new one.

    With many channels a state fits its own frames so closely that none would leave on its own.
    """
    room = int(len(fit.sizes) < max_states)
    scatter = np.pad(fit.scatter, ((0, room), (0, 0), (0, 0)))
    evidence = fit.emissions.log_evidence
    before, stretches = evidence(scatter), _stretches(fit, rng)
    gains = np.empty((len(stretches), len(scatter)))
    for row, (source, stretch) in enumerate(stretches):
        moved = fit.data.scatter(fit.states[:, source], stretch)
        after = scatter + moved
        after[source] = scatter[source] - moved
        change = evidence(after) - before
        gains[row] = change + change[source]
        gains[row, source] = -np.inf
    sources = np.array([source for source, _ in stretches])
    for batch in _batches(np.where(gains > 0, gains, -np.inf), sources, singles=2):
        states = np.pad(fit.states, ((0, 0), (0, room)))
        for row, target in batch:
            source, stretch = stretches[row]
            states[stretch, target] += states[stretch, source]
            states[stretch, source] = 0
        yield states


def _stretches(fit: Fit, rng: np.random.Generator) -> list[tuple[int, slice]]:
    """Return the longest runs of one state, each whole and on both sides of a random cut."""
    labels = fit.states.argmax(1)
    edges = np.union1d(np.flatnonzero(np.diff(labels)) + 1, [*fit.data.time.firsts, len(labels)])
    stretches = []
    for run in np.argsort(-np.diff(edges), kind="stable")[:_LONGEST_RUNS]:
        begin, end = edges[run : run + 2]
        cut = rng.integers(begin, end)
        spans = [(begin, end), (begin, cut), (cut, end)] if cut > begin else [(begin, end)]
        stretches += [(labels[begin], slice(*span)) for span in spans]
    return stretches


def _batches(
    gains: np.ndarray, sources: np.ndarray, singles: int
) -> Iterator[list[tuple[int, int]]]:
    """Yield (row, column) cells: at once all the gains that share no state, then the best singly.

    A cell takes frames from state ``sources[row]`` and gives them to state ``column``.
    """
    order = np.argsort(-gains, axis=None, kind="stable")[: np.isfinite(gains).sum()]
    cells = [divmod(int(cell), gains.shape[1]) for cell in order]
    together: list[tuple[int, int]] = []
    touched: set[int] = set()
    for row, column in cells[: (gains > 0).sum()]:
        if touched.isdisjoint((sources[row], column)):
            together.append((row, column))
            touched.update((sources[row], column))
    if len(together) > 1:
        yield together
    for cell in cells[:singles]:
        yield [cell]
