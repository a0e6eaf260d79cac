"""Families whose normaliser has no closed form."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from numbers import Integral

import torch
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.families.exponential import ExponentialFamily

_CHUNK_VALUES = 2**19


class MonteCarloFamily(ExponentialFamily):
    """Estimates the normaliser as an average over draws from the prior.

    The draws come from fixed quasi-random numbers, so the estimate is one smooth function that
    the search and autograd can climb. It is accurate while several draws land within each
    block's posterior, which needs parameters that fall into independent groups of one or two.

    Attributes:
        num_samples: K, the number of draws. A power of two is best.
    """

    num_samples: int = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.num_samples, Integral) or not 2 <= self.num_samples <= 2**20:
            raise InputError(
                f"{type(self).__name__}: expected num_samples to be an integer from 2 to 2**20, "
                f"got {self.num_samples!r}."
            )
        object.__setattr__(self, "num_samples", int(self.num_samples))

    @abstractmethod
    def sample_prior(self, uniform: Tensor) -> Tensor:
        """Turn numbers in (0, 1), (K, T), into draws of θ, (K, P), differentiably."""

    @abstractmethod
    def log_likelihood(self, theta: Tensor, count: Tensor, total: Tensor) -> Tensor:
        """Return η(θ)·total - count·A(θ) for θ, (K, P), count, (B, 1, 1), and total, (B, 1, T).

        Returns:
            (B, K, P) if the columns are independent, so that each is averaged on its own, or else
            their sum, (B, K, 1).
        """

    def log_normalizer(self, count: Tensor, total: Tensor) -> Tensor:
        parts = [
            (weights.logsumexp(1) - math.log(self.num_samples)).sum(-1)
            for _, weights in self._log_weights(count, total)
        ]
        return torch.cat(parts).reshape(total.shape[:-1])

    def posterior_mean(self, count: Tensor, total: Tensor) -> Tensor:
        parts = self._log_weights(count, total)
        return torch.cat([(weights.softmax(1) * theta).sum(1) for theta, weights in parts])

    def _log_weights(self, count: Tensor, total: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        width = total.shape[-1]
        theta = self.sample_prior(_sobol(self.num_samples, width).to(total.device, copy=True))
        rows = max(1, _CHUNK_VALUES // theta.numel())
        counts, totals = count.reshape(-1, 1, 1), total.reshape(-1, 1, width)
        for part in zip(counts.split(rows), totals.split(rows), strict=True):
            yield theta, self.log_likelihood(theta, *part)


@lru_cache(maxsize=8)
def _sobol(size: int, width: int) -> Tensor:
    """Return Sobol points, moved to the middles of their cells. Saved fusions rely on them."""
    with torch.device("cpu"):  # the engine runs nowhere else
        points = torch.quasirandom.SobolEngine(width).draw(size, dtype=torch.float64)
    return points + 0.5 / 2 ** math.ceil(math.log2(size))
