"""The conjugate prior of both kinds of emission, in whitened coordinates.

A frame is y ~ N(A u, Σ), where u is [1] or [1, previous frame]. A state is known by its scatter
Σ z zᵀ over z = [u, y], of shape (P + D, P + D), whose first entry is its number of frames.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import digamma

from torch_spahm.families._special import log_wishart_normalizer
from torch_spahm.hmm._moments import Moments

_WEIGHT_RANGE = (1e-9, 1.0)
_REFITS = 20


@dataclass(frozen=True)
class EmissionPrior:
    """Σ ~ InverseWishart(D + 2, noise_weight·I) and A ~ MatrixNormal(0, Σ, I / mean_weight).

    With both weights at 1 this is the unit-information prior: the one-state model of the data,
    worth one frame. Learning may only weaken it, as states that are far apart need.
    """

    width: int
    mean_weight: float = 1.0
    noise_weight: float = 1.0
    learns_noise: bool = True

    @classmethod
    def start(cls, width: int, noise_prior: float | None) -> "EmissionPrior":
        return cls(width, noise_weight=noise_prior or 1.0, learns_noise=noise_prior is None)

    def log_evidence(self, scatter: np.ndarray) -> np.ndarray:
        """Return log p(frames), with A and Σ integrated out: (..., P + D, P + D) to (...)."""
        width, freedom = self.width, np.array(self.width + 2.0)
        count, logs = scatter[..., 0, 0], _log_diagonal(self._root(scatter))
        before = log_wishart_normalizer(freedom, width * np.log(self.noise_weight) / 2, width)
        after = log_wishart_normalizer(freedom + count, logs[..., -width:].sum(-1), width)
        mean = width * (np.log(self.mean_weight) / 2 - logs[..., :-width]).sum(-1)
        return after - before + mean - count * width * np.log(np.pi) / 2

    def expected_log_density(self, scatter: np.ndarray) -> np.ndarray:
        """Return Q, shaped as `scatter`, such that E[log p(y | u, A, Σ)] = -½ zᵀ Q z."""
        root = self._root(scatter)
        form = self._expected_precision(scatter, root)
        form[:, 0, 0] += (
            self.width * np.log(np.pi)
            + 2 * _log_diagonal(root)[:, -self.width :].sum(-1)
            - digamma((scatter[:, :1, 0] + self.width + 2 - np.arange(self.width)) / 2).sum(-1)
        )
        return form

    def refit(self, scatter: np.ndarray) -> "EmissionPrior":
        """Take an EM step on the two weights. It cannot lower the states' summed evidence."""
        width = self.width
        diagonal = self._expected_precision(scatter, self._root(scatter)).mean(0).diagonal()
        best = [width / diagonal[:-width].mean(), (width + 2) / diagonal[-width:].mean()]
        mean_weight, noise_weight = np.clip(best, *_WEIGHT_RANGE)
        noise_weight = noise_weight if self.learns_noise else self.noise_weight
        return replace(self, mean_weight=mean_weight, noise_weight=noise_weight)

    def fit(self, scatter: np.ndarray) -> "EmissionPrior":
        prior = self
        for _ in range(_REFITS):
            before, prior = prior, prior.refit(scatter)
            if prior == before:
                break
        return prior

    def estimate(self, scatter: np.ndarray) -> Moments:
        """Return moments whose emissions are the posterior means of A and Σ."""
        count, root = scatter[:, 0, 0], self._root(scatter)
        root /= root[:, :1, :1].copy()
        # So far all is divided by count + mean_weight, but E[Σ] has count + 1 below the line.
        rescale = np.sqrt((count + self.mean_weight) / (count + 1))
        root[:, -self.width :, -self.width :] *= rescale[:, None, None]
        return Moments(count, root[:, 1:, 0], root[:, 1:, 1:] @ root[:, 1:, 1:].mT)

    def factors(self, scatter: np.ndarray, random: np.random.Generator | None = None) -> np.ndarray:
        """Return Σ^(-½) [-A, I], (K, D, P + D), drawn from the posterior or else at its mean."""
        width, count = self.width, scatter[:, :1, 0]
        inverse = np.linalg.inv(self._root(scatter))
        if random is None:
            return np.sqrt(count + 1)[:, None] * inverse[:, -width:]
        # Bartlett's factor of the Wishart, beside the standard normals that become A.
        draw = np.tril(random.normal(size=inverse[:, -width:].shape), scatter.shape[-1] - width)
        diagonal = np.arange(-width, 0)
        draw[:, diagonal, diagonal] = np.sqrt(random.chisquare(count + 3 + np.arange(width)))
        return draw @ inverse

    def _root(self, scatter: np.ndarray) -> np.ndarray:
        """Factor the posterior, whose parameters are the blocks of this one matrix."""
        ridge = np.full(scatter.shape[-1], self.mean_weight)
        ridge[-self.width :] = self.noise_weight
        return np.linalg.cholesky(scatter + np.diag(ridge))

    def _expected_precision(self, scatter: np.ndarray, root: np.ndarray) -> np.ndarray:
        """Return E[[-A, I]ᵀ Σ⁻¹ [-A, I]]."""
        inverse, scales = np.linalg.inv(root), np.full(root.shape[:2], float(self.width))
        scales[:, -self.width :] += 2 + scatter[:, :1, 0]
        return inverse.mT @ (scales[:, :, None] * inverse)


def _log_diagonal(root: np.ndarray) -> np.ndarray:
    return np.log(root.diagonal(axis1=-2, axis2=-1))
