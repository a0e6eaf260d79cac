"""A GP as a weighted sum of features: a line, a curve for each input, and a kernel at points."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

_SPAN = 2.5  # standard deviations either side of the mean, over which an input's steps lie
_LEAST_EIGENVALUE = 1e-7  # of the largest. Below it, a sum's rounding would pass for evidence
_BANDS = 3
LEVEL, LINE, CURVE, KERNEL = range(4)
ROWS_A_WEIGHT = 5
MOST_STEPS, MOST_CURVE_WEIGHTS = 16, 200


class Groups(NamedTuple):
    """Weights in one group share a prior variance, and groups of one kind borrow strength.

    Attributes:
        of: (P,) each weight's group.
        kinds: (G,).
        usual: (G,) the variances to start from.
        is_optional: (G,) whether the group adds to a shared line and the sites' levels.
    """

    of: Tensor
    kinds: Tensor
    usual: Tensor
    is_optional: Tensor


@dataclass(frozen=True, eq=False)
class Features:
    """Inputs are (N, D), and those that are `curved` are about standardised.

    Attributes:
        centre: (D,) the mean input.
        curved: (C,) the positions of the inputs that get a curve.
        knots: (K,) where a curve has its smooth steps. Independent weights on them make it a
            random walk, which can follow a threshold as well as a bend.
        metric: (D, D) takes inputs to where a Matérn-3/2 kernel has a lengthscale of 1.
        points: (M, D) the inducing points.
    """

    centre: Tensor
    curved: Tensor
    knots: Tensor
    metric: Tensor
    points: Tensor

    @classmethod
    def additive(cls, is_curved: Tensor, steps: int) -> "Features":
        """Return features with no kernel, which need nothing to be known of the rows."""
        knots = torch.linspace(-_SPAN, _SPAN, 2 * steps + 1, dtype=torch.float64)[1::2].clone()
        eye = torch.eye(len(is_curved), dtype=torch.float64)
        return cls(0 * eye[0], is_curved.nonzero()[:, 0], knots, eye, eye[:0].clone())

    @classmethod
    def around(cls, x: Tensor, num_points: int) -> "Features":
        """Return features for rows at hand, in random order. Each point is amid several rows."""
        width, room = x.shape[1], len(x) // ROWS_A_WEIGHT
        steps = min(MOST_STEPS, min(room, MOST_CURVE_WEIGHTS) // width)
        line = cls.additive(torch.ones(width).bool(), steps)
        distances = torch.cdist(x[: min(num_points, room)], x)
        nearest = distances.topk(min(ROWS_A_WEIGHT, len(x)), largest=False).indices
        return replace(line, metric=line.metric / width**0.5, points=x[nearest].mean(1))

    def __len__(self) -> int:
        return 1 + len(self.centre) + len(self.curved) * len(self.knots) + len(self.points)

    def __call__(self, x: Tensor) -> Tensor:
        """(..., N, D) to (..., N, P)."""
        slope = 2 * len(self.knots) / _SPAN
        steps = (slope * x[..., self.curved.long(), None] - slope * self.knots).sigmoid_()
        steps = steps.flatten(-2).mul(2).sub_(1)  # a tanh, in a third of the time
        return torch.cat([self.line(x), steps, self.kernel(x)], -1)

    def line(self, x: Tensor) -> Tensor:
        """Return the first 1 + D features."""
        return torch.cat([torch.ones_like(x[..., :1]), x - self.centre], -1)

    def kernel(self, x: Tensor) -> Tensor:
        """Return the last M features."""
        a, b = ((each - self.centre) @ (3**0.5 * self.metric) for each in (x, self.points))
        squares = (a @ (-2 * b.T)).add_(a.square().sum(-1, keepdim=True)).add_(b.square().sum(-1))
        distance = squares.clamp_min_(1e-30).sqrt_()
        decay = distance.neg().exp_()
        return decay.addcmul(decay, distance)

    @cached_property
    def whitener(self) -> Tensor:
        """(P, P) takes independent weights to the features' own, with the kernel's prior."""
        values, vectors = torch.linalg.eigh(self.kernel(self.points))
        scales = torch.where(values > _LEAST_EIGENVALUE * values[-1:], values.abs().rsqrt(), 0.0)
        eye = torch.eye(len(self) - len(values)).to(values)
        return torch.block_diag(eye, (vectors * scales).flip(1))

    @cached_property
    def groups(self) -> Groups:
        """Each input's slope is a group, and so is its curve.

        So is each band of the kernel's spectrum, which lets sums taken under one lengthscale show
        that the function is smoother or rougher than that.
        """
        width, curves, steps = len(self.centre), len(self.curved), max(len(self.knots), 1)
        ranks = torch.arange(1, len(self.points) + 1) / max(len(self.points), 1)
        bands = _BANDS - 1 + (ranks.log() / 1.1).ceil().long().clamp_min(1 - _BANDS)
        sizes = torch.tensor([1, width, curves, _BANDS])
        of = [
            torch.arange(1 + width),
            1 + width + torch.arange(curves).repeat_interleave(len(self.knots)),
            1 + width + curves + bands,
        ]
        usual = self.centre.new_tensor([10, 0.5 / width, 0.1 / (width * steps), 0.3])
        kinds = torch.arange(4).repeat_interleave(sizes).to(usual.device)
        return Groups(torch.cat(of).to(usual.device), kinds, usual[kinds], kinds > LINE)
