"""The layer that all the sites share, and the effects by which they differ from it."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm._moments import sum_by_label
from torch_spahm.gp._layers.features import Features, Groups
from torch_spahm.gp._layers.links import Classes, Link, Warp
from torch_spahm.gp._layers.weights import Weights, posterior
from torch_spahm.gp._maths.linalg import times
from torch_spahm.gp._maths.posterior import CHUNK

LEARNING_ROWS = 10_000
"""The most rows of one site that are read until the last sums."""

NOISE_ROWS = 5  # how many of its own rows the shared noise counts for, at a site
_DRAWS, _BAND = 1024, 96
_NEWTON_STEPS, _SHORT_STEP = 15, 0.1


class Rows(NamedTuple):
    """Inputs, (N, D), and targets, (N,), in an order that has nothing to do with either.

    Rows with the same number in `groups`, (N,), err alike, as one patient's visits do.
    """

    x: Tensor
    y: Tensor
    groups: Tensor | None = None

    def take(self, index: slice) -> "Rows":
        return Rows(*(part[index] for part in self if part is not None))

    def first(self, count: int) -> "Rows":
        return self.take(slice(count))

    def chunks(self) -> Iterator["Rows"]:
        size = CHUNK if self.groups is None else LEARNING_ROWS  # a cut parts a group's rows
        return (self.take(slice(at, at + size)) for at in range(0, len(self.x), size))


class Ties(NamedTuple):
    """Each row's group, (N,) from 0 to G - 1, their sizes, (G,), and the correlation in one."""

    groups: Tensor
    sizes: Tensor
    correlation: Tensor

    @property
    def repeats(self) -> float:
        """How many rows' worth say nothing new of the noise."""
        return float((self.sizes - 1).sum() * self.correlation)

    def sums(self, values: Tensor) -> Tensor:
        """(..., N, K) to (..., G, K)."""
        return sum_by_label(values.movedim(-2, 0), self.groups, len(self.sizes)).movedim(0, -2)


@dataclass(frozen=True, eq=False)
class SharedGP:
    """T latent functions on one set of features.

    Attributes:
        weights: Of the features. The root's first columns are what the rows have told most about.
        spread: (T, D + 2) the variances among sites of their level, their slopes, and their gain,
            which multiplies the shared function.
        scatter: (D, D) a root of the inputs' covariance.
        sites: () how many showed the `spread`, or 0 if their differences are part of the noise.
        correlation: () of the errors of two rows in one group.
    """

    link: Link
    features: Features
    weights: Weights
    spread: Tensor
    scatter: Tensor
    sites: Tensor
    correlation: Tensor

    def ties(self, rows: Rows) -> Ties | None:
        if rows.groups is None:
            return None
        _, groups, sizes = rows.groups.unique(return_inverse=True, return_counts=True)
        return Ties(groups, sizes, self.correlation)

    def mean(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """(N, D) to (T, N). `weights`, (T, P), take the place of the shared function's."""
        weights = self.weights.mean if weights is None else weights
        return torch.cat([weights @ self.features(part).T for part in x.split(CHUNK)], 1)

    def moments(self, x: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return that mean, and the shared function's variance, (T, N)."""
        weights = self.weights.mean if weights is None else weights
        parts = [
            torch.stack([weights @ each.T, (each @ self.weights.root).square().sum(2)])
            for each in map(self.features, x.split(CHUNK))
        ]
        return tuple(torch.cat(parts, 2))

    def design(self, x: Tensor, mean: Tensor) -> Tensor:
        """Return what a site's effects multiply, (T, N, D + 2), given the shared `mean`."""
        line = self.features.line(x).expand(len(mean), -1, -1)
        return torch.cat([line, (mean - self.middle)[..., None]], 2)

    @cached_property
    def middle(self) -> Tensor:
        """(T, 1) the value at the mean input, which a site's gain leaves alone."""
        return self.mean(self.features.centre[None])

    def draws(self, count: int = _DRAWS) -> Tensor:
        """Return made-up inputs, (count, D), with the mean and covariance of the real ones."""
        return self.features.centre + _normal(count, len(self.scatter)) @ self.scatter.T

    def write(self) -> dict[str, Tensor]:
        parts = {**tensors_of(self.link), **tensors_of(self.features), **self.weights._asdict()}
        return {f"shared/{k}": v for k, v in (parts | tensors_of(self)).items()}

    @classmethod
    def read(cls, arrays: Arrays) -> "SharedGP":
        own = under("shared/", arrays)
        link = built(Classes if "count" in own else Warp, own)
        weights = Weights(*(own[name] for name in Weights._fields))
        rest = own["spread"], own["scatter"], own["sites"], own.get("correlation", torch.zeros(()))
        return cls(link, built(Features, own), weights, *rest)


@lru_cache(4)
def _normal(count: int, width: int) -> Tensor:
    even = torch.quasirandom.SobolEngine(width, True, seed=0).draw(count).double()
    return torch.special.ndtri(even.clamp(1e-6, 1 - 1e-6))


def effect_groups(width: int) -> Groups:
    kinds = torch.tensor([0, *[1] * width, 2])
    usual = torch.tensor([0.5, 0.02 / width, 0.05], dtype=torch.float64)
    return Groups(torch.arange(width + 2), kinds, usual[kinds], kinds > 0)


def weighed(values: Tensor, weights: Tensor, ties: Ties | None) -> Tensor:
    """Multiply (..., N, K) by the rows' precision, which without `ties` is `weights`, (T, N).

    With them a group's mean counts for less, by its design effect. The contrasts within it could
    count for more, but Newton's steps for classes would then diverge.
    """
    weights = weights[..., None]
    if ties is None:
        return values * weights
    means = ties.sums(values * weights) / ties.sums(weights)
    excess = (ties.sizes[:, None] - 1) * ties.correlation
    return (values - (means * excess / (1 + excess))[..., ties.groups, :]) * weights


def gram_of(design: Tensor, weights: Tensor, working: Tensor, ties: Ties | None = None) -> Tensor:
    """Weigh rows, (..., N, K), with the working targets, (T, N), last: (T, K + 1, K + 1)."""
    size, pulls = design.shape[-1], weighed(working[..., None], weights, ties)[..., 0]
    upper = design.new_zeros(len(working), size + 1, size + 1)
    for first in range(0, size, _BAND):  # in bands, to skip most of the lower triangle
        band = slice(first, min(first + _BAND, size))
        upper[:, band, first:size] = (
            weighed(design[..., band], weights, ties).mT @ design[..., first:]
        )
    upper[:, :size, size], upper[:, size, size] = times(design.mT, pulls), (pulls * working).sum(1)
    return upper.triu_() + upper.triu(1).mT


def turned(gram: Tensor, turn: Tensor) -> Tensor:
    """Return what `gram_of` would for a design that is multiplied by `turn`, (K, K)."""
    turn = torch.block_diag(turn, turn.new_ones(1, 1))
    return turn.T @ gram @ turn


def fit_effects(
    link: Link,
    design: Tensor,
    offset: Tensor,
    targets: Tensor,
    prior: Tensor,
    noise: Tensor,
    ties: Ties | None,
) -> tuple[Tensor, Tensor]:
    """Return the mean, (T, K), and root, (T, K, K), of effects that add to an `offset`, (T, N)."""
    moved, mean = torch.zeros_like(offset), torch.zeros_like(prior)
    for _ in range(_NEWTON_STEPS):
        weights, working = link.linearised(offset + moved, targets)
        found, root = posterior(gram_of(design, weights, working - offset, ties), prior, noise)
        length = times(design, found - mean).square().mean(1, keepdim=True).sqrt()
        if link.has_noise or length.max() < _SHORT_STEP:
            return found, root
        mean = mean + (found - mean) / length.clamp_min(1)  # the odds' curvature holds that far
        moved = times(design, mean)
    return mean, root


def tensors_of(record: Any) -> dict[str, Tensor]:
    """Return those fields of a dataclass that are tensors."""
    found = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def built(kind: Any, tensors: Arrays) -> Any:
    return kind(*(tensors[field.name] for field in fields(kind)))


def under(prefix: str, arrays: Arrays) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
