"""The baseline: coordinate ascent on a factorised posterior, with a fixed number of layers.

The factors are each segment's histograms, each layer's low-rank Gaussian, and each superpixel's
label together with its own noise in every layer. A layer can empty, but none is ever added.
"""

import numpy as np
from scipy import special

from torch_spahm.segments._model import Model, compact
from torch_spahm.segments._prior import log_first_cover

_MAX_ITERATIONS = 200
_TOLERANCE = 1e-3


def mean_field(model: Model, start: np.ndarray) -> np.ndarray:
    """Start at the labels `start`, (N,), and return each superpixel's likeliest layer, (N,)."""
    members = np.eye(start.max() + 1)[start]
    rows, priors = map(np.stack, zip(*map(model.prior.design, range(start.max() + 1)), strict=True))
    covariances = np.linalg.inv(np.eye(rows.shape[2]) + rows.mT @ rows)
    means = priors
    for _ in range(_MAX_ITERATIONS):
        z = (rows @ means[..., None])[..., 0].T
        behind = 1 - members.cumsum(1)
        heights = z + members * _hazard(z) - behind * _hazard(-z)
        means = (covariances @ (priors[..., None] + rows.mT @ heights.T[..., None]))[..., 0]

        z = (rows @ means[..., None])[..., 0].T
        before = members
        members = special.softmax(log_first_cover(z) + model.appearance.fits(members), axis=1)
        if np.abs(members - before).max() < _TOLERANCE:
            break
    return compact(members.argmax(1))


def _hazard(z: np.ndarray) -> np.ndarray:
    """Return φ(z) / Φ(z), by which the mean of N(z, 1) rises given that it is positive."""
    return np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))
