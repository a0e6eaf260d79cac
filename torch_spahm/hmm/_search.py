"""One climb: coordinate ascent, and any move that raises the bound, until none does.

This is not `search.climb`. The states are soft, so a move is judged only after some steps of
ascent, and the end is where the gains become small.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from torch_spahm.hmm._inference import Fit
from torch_spahm.hmm._proposals import deletions, merges, transfers

_TOLERANCE = 1e-4  # nats a frame
_FIRST_STEPS = 3
_TRIAL_STEPS = 8
_EMPTY = 1e-3  # frames


@dataclass(frozen=True)
class Climb:
    """Where a climb ended, the bound after each update, and whether nothing more helped."""

    fit: Fit
    bounds: list[float]
    converged: bool


def climb(start: Fit, max_states: int, max_iterations: int, rng: np.random.Generator) -> Climb:
    """An iteration is one step of ascent, or one accepted move."""
    bounds: list[float] = []
    for fit in _improvements(start, max_states, rng):
        bounds.append(fit.bound)
        if len(bounds) == max_iterations:
            return Climb(fit, bounds, converged=False)
    return Climb(fit, bounds, converged=True)


def _improvements(fit: Fit, max_states: int, rng: np.random.Generator) -> Iterator[Fit]:
    tolerance = _TOLERANCE * len(fit.data)
    moves = (merges, partial(transfers, max_states=max_states, rng=rng), deletions)
    # Surplus states slow the ascent to a crawl, so the first moves do not wait for it.
    for _ in range(_FIRST_STEPS):
        yield (fit := fit.step())
    while True:
        before = fit
        for move in moves:
            while better := _first_better(fit, move(fit), tolerance):
                yield (fit := better)
        gain = np.inf
        while gain > tolerance:
            last, fit = fit, fit.step()
            gain = fit.bound - last.bound
            yield fit
        if fit.bound - before.bound < _TRIAL_STEPS * tolerance:
            return


def _first_better(fit: Fit, proposals: Iterable[np.ndarray], tolerance: float) -> Fit | None:
    """Return the first proposal that beats `fit` within a few steps, if any does."""
    for states in proposals:
        states = states[:, states.sum(0) > _EMPTY]
        target = fit.bound + tolerance * (states.shape[1] >= len(fit.sizes))
        rival = Fit.guess(fit.data, states, fit.emissions, fit.transitions)
        for steps_left in reversed(range(_TRIAL_STEPS)):
            before, rival = rival, rival.step()
            if rival.bound > target:
                return rival
            if (rival.bound - before.bound) * steps_left < target - rival.bound:
                break
    return None
