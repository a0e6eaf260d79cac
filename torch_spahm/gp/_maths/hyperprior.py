"""The clients' priors on their hyperparameters, as a table, since a prior's code is never sent."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_spahm._rounds.stages import Record
from torch_spahm.aggregation import Arrays
from torch_spahm.gp._maths.factors import median

OFFSETS = 0.01 * torch.linspace(-7.5, 7.5, 61, dtype=torch.float64).sinh()
"""The table's knots, around a model's own values: 0.0025 apart there, and reaching to ±9."""

_WIDEST, _HALVINGS = 30.0, 50


@dataclass(frozen=True)
class Hyperprior(Record):
    """A log density that is a sum over Q values: P hyperparameters, then each task's log noise.

    Its slope is linear between the knots and beyond them, so a log-normal prior is exact.
    """

    _PREFIX = "_hyperprior/"

    centre: Tensor  # (Q,)
    slopes: Tensor  # at `centre + OFFSETS`, (Q, K)

    @classmethod
    def of(cls, uploads: Sequence[Arrays]) -> "Hyperprior | None":
        """Average those of the clients that have one, so that it counts once."""
        own = [cls(_centre(u), u["hyperprior"]) for u in uploads if "hyperprior" in u]
        if not own:
            return None
        own = [each for each in own if len(each.centre) == max(len(o.centre) for o in own)]
        centre = median(torch.stack([each.centre for each in own]))
        knots = centre[:, None] + OFFSETS.to(centre)
        return cls(centre, torch.stack([each._at(knots)[1] for each in own]).mean(0))

    @classmethod
    def find(cls, state: Arrays, device: torch.device | str) -> "Hyperprior | None":
        return cls.read(state, device) if cls._PREFIX + "centre" in state else None

    def at(self, hyperparameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log density of (P,) hyperparameters, up to a constant, and its gradient."""
        values, slopes = self._part(slice(len(hyperparameters)))._at(hyperparameters[:, None])
        return values.sum(), slopes[:, 0]

    def _part(self, values: slice) -> "Hyperprior":
        return Hyperprior(self.centre[values], self.slopes[values])

    def _at(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return each term of the log density at `values` (Q, S), and its slope."""
        knots, offsets = OFFSETS.to(values), values - self.centre[:, None]
        left = (torch.bucketize(offsets, knots) - 1).clamp(0, len(knots) - 2)
        step, first = offsets - knots[left], self.slopes.gather(1, left)
        slope = first + (self.slopes.diff() / knots.diff()).gather(1, left) * step
        areas = torch.nn.functional.pad(torch.cumulative_trapezoid(self.slopes, knots), (1, 0))
        areas = areas - areas[:, len(knots) // 2, None]
        return areas.gather(1, left) + step * (first + slope) / 2, slope


def likeliest_noise(error: Tensor, count: Tensor, hyperprior: Hyperprior | None) -> Tensor:
    """Return the variance, of shape `tasks`, given the sum of `count` rows' squared errors."""
    if hyperprior is None:
        return error / count
    own, plain = hyperprior._part(slice(-error.numel(), None)), (error / count).reshape(-1, 1).log()
    found = plain
    for halving in range(_HALVINGS):
        slope = count / 2 * (plain - found).expm1() + own._at(found)[1]
        found = found + slope.sign() * _WIDEST / 2 ** (halving + 1)
    return found.exp().reshape(error.shape)


def _centre(upload: Arrays) -> Tensor:
    own = upload["hyperparameters"]
    return torch.cat([own, upload.get("noise", own[:0]).log().reshape(-1)])
