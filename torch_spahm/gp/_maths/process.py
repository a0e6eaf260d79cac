"""Predicting with any Gaussian process: in batches, after more evaluations, and for GPyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import LinearOperator, to_linear_operator
from torch import Tensor

from torch_spahm.gp._maths.linalg import cholesky, diagonal, solve_lower, times

_GROUP = 256  # rows whose whole covariance is cheap, even if only a part of it is wanted


class Process(Protocol):
    """Moments at inputs (..., N, D) in float64. The last of a batch's dimensions is any tasks'."""

    def mean_at(self, x: Tensor) -> Tensor:
        """(..., N)."""

    def variance_at(self, x: Tensor) -> Tensor:
        """(..., N)."""

    def covariance_at(self, x: Tensor) -> Tensor:
        """(..., N, N)."""


@dataclass(frozen=True)
class Observed:
    """A process given exact rows: inputs (..., n, D), and targets and their noises, (..., n).

    The process is their prior, so they need not lie near any inducing point.
    """

    before: Process
    x: Tensor
    y: Tensor
    noise: Tensor

    def mean_at(self, x: Tensor) -> Tensor:
        residual, parts = self.y - self.before.mean_at(self.x), []
        for rows in x.split(_GROUP, dim=-2):
            lower, gain, _ = self._blocks(rows)
            shift = times(gain.mT, solve_lower(lower, residual[..., None])[..., 0])
            parts.append(self.before.mean_at(rows) + shift)
        return torch.cat(parts, dim=-1)

    def variance_at(self, x: Tensor) -> Tensor:
        parts = [diagonal(self.covariance_at(rows)) for rows in x.split(_GROUP, dim=-2)]
        return torch.cat(parts, dim=-1).clamp_min(0)

    def covariance_at(self, x: Tensor) -> Tensor:
        _, gain, among = self._blocks(x)
        return among - gain.mT @ gain

    def _blocks(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, n = torch.broadcast_shapes(self.x.shape[:-2], x.shape[:-2]), self.x.shape[-2]
        both = torch.cat([each.expand(*batch, -1, -1) for each in (self.x, x)], dim=-2)
        joint = self.before.covariance_at(both)
        lower = cholesky(joint[..., :n, :n] + torch.diag_embed(self.noise))
        return lower, solve_lower(lower, joint[..., :n, n:]), joint[..., n:, n:]


def in_batches(at: Callable[[Tensor], Tensor], x: Tensor, tasks: int, is_joint: bool) -> Tensor:
    """Apply a function of rows (N, D) to a batch (..., q, D), whose `tasks` dimension has size 1.

    It returns (*tasks, N), or (*tasks, N, N) if `is_joint`. `tasks` is 0 or 1.
    """
    if x.ndim == 2:
        return at(x)
    size, sets = x.shape[-2], x.flatten(0, -3)
    if is_joint:
        groups = [at(group.flatten(0, 1)) for group in sets.split(max(_GROUP // size, 1))]
        blocks = [each.unflatten(-1, (-1, size)).unflatten(-3, (-1, size)) for each in groups]
        found = torch.cat([block.diagonal(0, -4, -2) for block in blocks], dim=-1).movedim(-1, 0)
    else:
        found = at(sets.flatten(0, 1)).unflatten(-1, (-1, size)).movedim(-2, 0)
    return found.reshape(*x.shape[: -2 - tasks], *found.shape[1:])


def distribution_at(process: Process, x: Tensor, tasks: tuple[int, ...]) -> MultivariateNormal:
    """Predict in the dtype and on the device of `x`. The tasks are the batch's last dimension."""
    mean = process.mean_at(x.double()).to(x)
    if x.ndim == 2 and mean.shape[:-1] == tasks:
        lazy = LazyCovariance(x.expand(*tasks, -1, -1), process.covariance_at, process.variance_at)
        return MultivariateNormal(mean, lazy)
    dense = process.covariance_at(x.double()).to(x)
    return MultivariateNormal(mean, to_linear_operator(dense.expand(*mean.shape, -1)))


def by_task(distribution: MultivariateNormal, tasks: tuple[int, ...]) -> MultivariateNormal:
    """Lay out a batch of tasks as GPyTorch's multitask models do, with a mean of (..., N, T)."""
    return MultitaskMultivariateNormal.from_batch_mvn(distribution) if tasks else distribution


class LazyCovariance(LinearOperator):
    """A covariance at inputs `x` (N, D), repeated by task, computed in float64 on demand.

    Its diagonal, all that most callers want, never needs the (N, N) matrix.
    """

    def __init__(
        self, x: Tensor, dense: Callable[[Tensor], Tensor], variance: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(x, dense=dense, variance=variance)
        self.x, self._dense, self._variance = x, dense, variance

    @property
    def _inputs(self) -> Tensor:
        return self.x.reshape(-1, *self.x.shape[-2:])[0].double()

    def to_dense(self) -> Tensor:
        return self._dense(self._inputs).to(self.x).expand(self.shape)

    def _diagonal(self) -> Tensor:
        return self._variance(self._inputs).to(self.x).expand(self.shape[:-1])

    def _size(self) -> torch.Size:
        return torch.Size([*self.x.shape[:-1], self.x.shape[-2]])

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.to_dense() @ rhs

    def _transpose_nonbatch(self) -> "LazyCovariance":
        return self

    def _getitem(self, *indices: Any) -> LinearOperator:
        return to_linear_operator(self.to_dense())._getitem(*indices)

    def _get_indices(self, *indices: Any) -> Tensor:
        return to_linear_operator(self.to_dense())._get_indices(*indices)
