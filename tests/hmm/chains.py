"""Simulated sequences, with the states that made them."""

from dataclasses import dataclass

import numpy as np

from torch_spahm.hmm import HMM
from torch_spahm.hmm._moments import Moments
from torch_spahm.hmm._parameters import Parameters

CORNERS = np.array([[0.0, 0], [6, 0], [0, 6], [6, 6], [-6, 3], [3, -6]])


@dataclass
class Simulated:
    sequences: list[np.ndarray]
    paths: list[np.ndarray]


def simulate(intercepts, coefficients=None, *, states=None, lengths=(150, 120), stay=0.93, seed=0):
    """Visit `states` in a random cycle, so that none is missed. The noise is standard normal."""
    rng = np.random.default_rng(seed)
    count, width = intercepts.shape
    cycle = rng.permutation(np.arange(count) if states is None else states)
    visits = np.cumsum(rng.random(sum(lengths)) > stay)
    paths = np.split(cycle[visits % len(cycle)], np.cumsum(lengths)[:-1])
    sequences = []
    for path in paths:
        frames = intercepts[path] + rng.normal(size=(len(path), width))
        if coefficients is not None:
            for t in range(1, len(path)):
                frames[t] += coefficients[path[t]] @ frames[t - 1]
        sequences.append(frames)
    return Simulated(sequences, paths)


def rotations(*angles):
    """Dynamics that share their mean and spread, so that only autoregression tells them apart."""
    return 0.95 * np.array([[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in angles])


def gaussian_hmm(means, *, frames=200.0, covariances=None, transitions=None):
    """Build a model from its parameters. `transitions` has the start as its last row."""
    means = np.asarray(means, dtype=float)
    count, width = means.shape
    if covariances is None:
        covariances = np.tile(np.eye(width), (count, 1, 1))
    if transitions is None:
        transitions = np.vstack([0.9 * np.eye(count) + 0.1 / count, np.full(count, 1 / count)])
    moments = Moments(np.broadcast_to(frames, count).astype(float), means, covariances)
    return HMM(Parameters(moments, np.asarray(transitions, dtype=float), 1, width))
