"""How hard the exact modes refine: until the pooled bound settles, and harder while it climbs.

On rows with detail that no site saw alone, the lengthscales must shrink severalfold, and a round's
sums show only a little more detail than its kernel has. So after a large gain the next round gets
more spare points, and its sums are taken where the lengthscales are heading.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_spahm._rounds.stages import Record
from torch_spahm.aggregation import Arrays
from torch_spahm.gp._maths.metric import log_spreads
from torch_spahm.gp._maths.posterior import Basis

# Gains are in nats a row, each of which is about that share of the RMSE.
_SETTLED, _BRISK = 2e-3, 5e-3
_LEAST_ROWS = 500  # so that a gain of under one nat never counts
_MOMENTUM, _LONGEST_MOVE = 0.9, 0.5


@dataclass(frozen=True)
class Pace(Record):
    _PREFIX = "_pace/"

    gain: Tensor  # of the last step
    steps: Tensor
    hyperparameters: Tensor  # where that step ended, (P,)
    most_spare: Tensor

    @classmethod
    def begin(cls, hyperparameters: Tensor, most_spare: int) -> "Pace":
        return cls(torch.tensor(0.0), torch.tensor(0), hyperparameters, torch.tensor(most_spare))

    @property
    def is_brisk(self) -> bool:
        return bool(self.gain > _BRISK)

    def after(
        self, moved: Basis, gain: Tensor, rows: Tensor, limits: Tensor
    ) -> tuple["Pace", Basis]:
        """Also return where to take the next sums, after a step that raised the bound by `gain`."""
        prior, now = moved.prior, moved.prior.hyperparameters
        gain = gain / rows.clamp_min(_LEAST_ROWS)
        pace = replace(self, gain=gain, steps=self.steps + 1, hyperparameters=now)
        if not (pace.is_brisk and self.steps):
            return pace, moved
        is_lengthscale = log_spreads(prior, moved.points).isfinite()
        ahead = _MOMENTUM * (now - self.hyperparameters).clamp(-_LONGEST_MOVE, 0) * is_lengthscale
        return pace, Basis(prior.at((now + ahead).clamp(*limits)), moved.points)


def has_settled(state: Arrays) -> bool:
    """The first step cannot tell, as its sums are a survey under another kernel."""
    pace = Pace.find(state)
    return pace is not None and bool(pace.steps > 1) and bool(pace.gain < _SETTLED)
