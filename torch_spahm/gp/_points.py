"""Where the fused inducing points lie, and which of them are kept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.fusion import Fusion
from torch_spahm.gp._prior import Prior

_MOST_PROBES = 2048


def member_means(fusion: Fusion, local_atoms: Sequence[Tensor]) -> Tensor:
    """Return the plain average of each global atom's copies, (L, D).

    The matcher's own estimate shrinks towards the centre of all points, which would carry a
    remote client's points, and their values, to where no client has rows.
    """
    copies = torch.cat(list(local_atoms))
    totals = sum_by_label(copies, torch.cat(fusion.assignments), len(fusion.counts))
    return totals / fusion.counts[:, None]


def most_informative(prior: Prior, points: Tensor, counts: Tensor, limit: int) -> Tensor:
    """Choose up to `limit` of `points` (L, D), and return their indices in order.

    This is a pivoted Cholesky factorisation. Each step takes the point that removes the most of
    the variance left at all the points, each weighted by the number of clients that hold it.
    """
    variance = prior.variance(points).reshape(-1, len(points))
    scale = variance.mean(1, keepdim=True)
    probes = slice(None, None, -(-len(points) // _MOST_PROBES))
    weights = counts[probes].to(points.dtype)
    shared = prior.covariance(points, points[probes]).reshape(len(variance), len(points), -1)
    shared, remaining = shared.clone(), variance.clone()
    columns = points.new_zeros(len(variance), limit, len(points))
    chosen: list[int] = []
    for step in range(limit):
        pivots = remaining + 1e-10 * scale
        score = (shared.square() @ weights / pivots / scale).sum(0)
        score[chosen] = -torch.inf
        chosen.append(best := int(score.argmax()))
        column = prior.covariance(points[best, None], points).reshape(-1, 1, len(points))
        column = (column - columns[:, None, :step, best] @ columns[:, :step])[:, 0]
        columns[:, step] = column = column / pivots[:, best, None].sqrt()
        remaining = (remaining - column**2).clamp_min(0)
        shared.baddbmm_(column[:, :, None], column[:, None, probes], alpha=-1)
    return torch.tensor(sorted(chosen), device=points.device)
