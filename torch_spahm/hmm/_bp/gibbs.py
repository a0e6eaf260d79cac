"""The moves that keep the number of behaviours: flips and paths, and the hyperparameters."""

from dataclasses import replace

import numpy as np

from torch_spahm.hmm._bp.state import State
from torch_spahm.hmm._chain import forward, sample_path

_STEP = 0.5  # on a log scale, for a prior of shape 1


def flip_shared(state: State, random: np.random.Generator) -> State:
    """Draw emissions and transitions. Given those, flip shared behaviours, and draw the paths."""
    model, numbers, tracks = state.model, np.array([*state.library]), {}
    column = {k: place for place, k in enumerate(state.library)}
    factors = model.emissions.factors(state.scatter(state.library), random)
    holders = np.array([own.holders for own in state.library.values()])
    for i, track in state.tracks.items():
        own = [column[k] for k in track.behaviours]
        has, shapes = np.isin(numbers, track.behaviours), model.pseudocounts(len(numbers))
        # The path tells nothing of a row's total, so that keeps its prior.
        rates = random.gamma(shapes) + np.finfo(float).tiny
        seen = random.gamma(shapes[np.ix_(own, own)] + track.counts) + np.finfo(float).tiny
        rates[np.ix_(own, own)] = rates[own][:, own].sum(1)[:, None] * seen / seen.sum(1)[:, None]
        log_emissions = model.data.log_likelihoods(factors, model.data.time.spans[i])

        holders -= has
        filtered, fit = forward(as_weights(rates[has][:, has]), log_emissions[:, has])
        for k in random.permutation(np.flatnonzero(holders)):
            other = has ^ (np.arange(len(has)) == k)
            if other.any():
                rival = forward(as_weights(rates[other][:, other]), log_emissions[:, other])
                odds = model.buffet.gains[holders[k]] * (1 if other[k] else -1)
                if rival[1] - fit + odds > random.logistic():
                    has, (filtered, fit) = other, rival
        holders += has
        path = sample_path(as_weights(rates[has][:, has]), filtered, random.random(len(filtered)))
        tracks[i] = model.track(i, numbers[has].tolist(), path)
    return State(model).with_tracks(tracks)


def draw_hyperparameters(state: State, random: np.random.Generator, stickiness: float) -> State:
    """Take a Metropolis step on each. Their Gamma priors have these means and shapes."""
    priors = {"mass": (1, 1), "concentration": (1, 1), "spread": (1, 1)}
    for name, (mean, shape) in (priors | {"stickiness": (stickiness, 100)}).items():
        old, step = getattr(state.model, name), random.normal() * _STEP / shape**0.5
        if mean == 0:  # all the prior's weight is there
            continue
        rival = state.under(replace(state.model, **{name: old * np.exp(step)}))
        prior = shape * (step - old * np.expm1(step) / mean)
        if rival.log_joint - state.log_joint + prior > -random.exponential():
            state = rival
    return state


def as_weights(rates: np.ndarray) -> np.ndarray:
    """Normalise (K, K) rates, and add a row for the first state, which is uniform."""
    weights = np.full((len(rates) + 1, len(rates)), 1 / len(rates))
    weights[:-1] = rates / rates.sum(1, keepdims=True)
    return weights
