"""The spatially dependent Pitman-Yor prior on ordered partitions of superpixels.

Layer k has a Gaussian process u_k of unit variance, and a threshold Φ⁻¹(w_k) whose stick w_k is
Beta(1 - discount, concentration + (k + 1)·discount). A superpixel belongs to the first layer that
lies below its threshold there. The layers are independent, so a partition's probability is a
product of one orthant probability for each.
"""

from functools import cache

import numpy as np
from scipy import special

from torch_spahm.segments._ep import Orthant, orthant

_QUANTILES = 512


class LayerPrior:
    """The prior of one image. It remembers layers, as a move leaves most of them as they were.

    Labels are (N,) integers from 0, the front layer, with no gaps.

    Args:
        loadings: (N, D) rows shorter than 1. The covariance of a layer is ``loadings @ loadings.T``
            off the diagonal, and independent noise brings each variance up to 1.
    """

    def __init__(self, loadings: np.ndarray, discount: float, concentration: float) -> None:
        self.loadings = loadings
        self._sticks = discount, concentration
        self._noise = np.sqrt(1 - np.square(loadings).sum(1, keepdims=True))
        # EP settles in fewer sweeps if consecutive sites are not neighbours.
        self._order = np.random.default_rng(0).permutation(len(loadings))
        self._designs: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._known: dict[tuple[int, bytes], Orthant] = {}

    def design(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return x, (N, D + 1), and m, (D + 1,): layer k covers n with probability E Φ(x_n·v).

        Here v ~ N(m, I), and its last entry is the threshold, over its standard deviation.
        """
        if k not in self._designs:
            mean, deviation = _threshold(k, *self._sticks)
            rows = np.c_[self.loadings, np.full(len(self.loadings), deviation)] / self._noise
            self._designs[k] = rows, np.r_[np.zeros(self.loadings.shape[1]), mean / deviation]
        return self._designs[k]

    def log_probability(self, labels: np.ndarray, floor: float = -np.inf) -> float:
        """Return the partition's log probability, or -inf once it is sure to be below `floor`."""
        layers = sorted(range(labels.max() + 1), key=lambda k: _key(labels, k) not in self._known)
        total = 0.0
        for k in layers:
            if total < floor:
                return -np.inf
            total += self._layer(labels, k).log_probability
        return total

    def log_conditionals(self, labels: np.ndarray) -> np.ndarray:
        """Return log p(superpixel n is in layer k | all the others' labels), (N, K)."""
        scores = []
        for k in range(labels.max() + 1):
            fit, rows = self._layer(labels, k), self.design(k)[0]
            z = rows @ fit.mean / np.sqrt(1 + (rows @ fit.covariance * rows).sum(1))
            seen, signs = self._signs(labels, k)
            z[seen] = signs * fit.held_out
            scores.append(z)
        return log_first_cover(np.stack(scores, axis=1))

    def _layer(self, labels: np.ndarray, k: int) -> Orthant:
        if (key := _key(labels, k)) not in self._known:
            (seen, signs), (rows, mean) = self._signs(labels, k), self.design(k)
            self._known[key] = orthant(rows[seen] * signs[:, None], mean)
        return self._known[key]

    def _signs(self, labels: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the superpixels that no layer before k hides, with 1 for its own and else -1."""
        seen = self._order[labels[self._order] >= k]
        return seen, np.where(labels[seen] == k, 1.0, -1.0)


def _key(labels: np.ndarray, k: int) -> tuple[int, bytes]:
    return k, np.sign(labels - k).astype(np.int8).tobytes()


def log_first_cover(z: np.ndarray) -> np.ndarray:
    """Return log p(k is the first layer to cover n), (N, K), if each covers with chance Φ(z)."""
    misses = special.log_ndtr(-z)
    return special.log_ndtr(z) + misses.cumsum(1) - misses


@cache
def _threshold(k: int, discount: float, concentration: float) -> tuple[float, float]:
    """Return the mean and standard deviation of Φ⁻¹(w_k), which is close to Gaussian."""
    levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    sticks = special.betaincinv(1 - discount, concentration + (k + 1) * discount, levels)
    thresholds = special.ndtri(sticks)
    return float(thresholds.mean()), float(thresholds.std())
