"""Births and deaths of behaviours that only one sequence has."""

import numpy as np

from torch_spahm.hmm._bp.gibbs import as_weights
from torch_spahm.hmm._bp.jumps import Proposal, accept, draw_track
from torch_spahm.hmm._bp.state import State
from torch_spahm.hmm._chain import forward, sample_path

_STRETCH = 3  # a newborn starts with up to this many times the frames that its covariance needs


def birth_or_death(
    state: State, i: int, random: np.random.Generator, exponent: float, from_prior: bool = False
) -> State:
    """Give sequence i a new behaviour, fitted to a stretch of it, or take one that only it has."""
    model, unique, track = state.model, _unique(state, i), state.tracks[i]
    entries = model.data.rows.shape[1]
    length = min(random.integers(entries, _STRETCH * entries + 10), len(track.path))
    begin = random.integers(len(track.path) - length + 1)

    def propose(source: State, k: int, target: State | None = None) -> Proposal:
        kept = [other for other in source.tracks[i].behaviours if other != k]
        count, labels = len(_unique(source, i)), source.tracks[i].labels
        if k in source.library:
            chance, born = 0.5 / count, []
        else:
            chance, born, labels[begin : begin + length] = 0.5 if count else 1, [k], k
        if from_prior:
            drawn = model.emissions.factors(np.zeros((len(born), entries, entries)), random)
            factors = np.vstack([model.emissions.factors(source.scatter(kept)), drawn])
        else:
            factors = _launch(source, i, kept + born, labels, random)
        options = [(range(len(factors)), 0)]
        track, log_q = draw_track(model, i, kept + born, factors, options, random, target)
        return Proposal(target or source.with_tracks({i: track}), log_q + np.log(chance))

    k = unique[random.integers(len(unique))] if unique and random.random() < 0.5 else None
    if k is not None and len(track.behaviours) == 1:
        return state
    k = state.unused_number if k is None else k
    new = propose(state, k)
    return accept(state, new, lambda: propose(new.state, k, state)[1], random, exponent)


def _launch(
    state: State, i: int, behaviours: list[int], labels: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Fit the emissions to sequence i's `labels`, draw a path, and fit them again to that.

    Without the second fit, a newborn seldom holds enough frames to pay for its parameters.
    """
    model, size, span = state.model, len(behaviours), state.model.data.time.spans[i]
    elsewhere = np.zeros((size, *state.tracks[i].scatter.shape[1:]))
    for k, own in zip(state.tracks[i].behaviours, state.tracks[i].scatter, strict=True):
        if k in behaviours:
            elsewhere[behaviours.index(k)] = state.library[k].scatter - own

    def fit(path: np.ndarray) -> np.ndarray:
        return model.emissions.factors(elsewhere + model.data.scatter_by_state(path, size, span))

    path = (labels[:, None] == behaviours) @ np.arange(1, size + 1) - 1  # -1 for a dying one
    weights = as_weights(model.pseudocounts(size))
    filtered, _ = forward(weights, model.data.log_likelihoods(fit(path), span))
    return fit(sample_path(weights, filtered, random.random(len(path))))


def _unique(state: State, i: int) -> list[int]:
    return [k for k in state.tracks[i].behaviours if state.library[k].holders == 1]
