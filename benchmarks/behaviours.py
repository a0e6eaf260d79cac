"""Sequences for the HMM benchmarks: unlabelled recordings, and simulations fitted to them."""

from functools import cache

import numpy as np
import pandas as pd

from torch_spahm import hmm
from torch_spahm.datasets._mocap import CHANNELS

STAY = 0.98  # the exercises last about 50 frames


def by_sequence(table):
    return [rows[list(CHANNELS)].to_numpy() for _, rows in table.groupby("sequence")]


@cache
def recordings(path):
    return by_sequence(pd.read_csv(path))


@cache
def real_behaviours(path, least=150):
    """Return the (previous, next) pairs of frames, (T, 2D), of each large behaviour found."""
    model = hmm.fit_bphmm(sequences := recordings(path), "autoregressive", iterations=100)
    pairs = np.concatenate([np.hstack([x[:-1], x[1:]]) for x in sequences])
    states = np.concatenate([own[1:] for own in model.paths])
    return [pairs[states == k] for k in np.flatnonzero(np.bincount(states) >= least)]


def dynamics(pairs):
    """Fit a stable autoregression: its mean, coefficients and a root of its noise."""
    before, after = np.hsplit(pairs - pairs.mean(0), 2)
    weights = np.linalg.lstsq(before, after)[0].T
    root = np.linalg.cholesky(np.cov((after - before @ weights.T).T) + 1e-6 * np.eye(len(weights)))
    weights *= min(1, 0.95 / abs(np.linalg.eigvals(weights)).max())
    return pairs.mean(0)[len(weights) :], weights, root


def simulate(library, count, length, random, each=4):
    """Return `count` sequences that each use `each` of `library`, and all their states."""
    sequences, paths = [], []
    for _ in range(count):
        own = random.choice(len(library), each, replace=False)
        path = own[
            np.cumsum((random.random(length) > STAY) * random.integers(1, each, length)) % each
        ]
        frames = [library[path[0]][0]]
        for mean, weights, root in (library[k] for k in path[1:]):
            frames.append(
                mean + weights @ (frames[-1] - mean) + root @ random.normal(size=len(mean))
            )
        sequences.append(np.array(frames))
        paths.append(path)
    return sequences, np.concatenate(paths)
