"""Thinning a set of inducing points."""

import torch
from torch import Tensor

from torch_spahm.gp._prior import Prior


def most_informative(prior: Prior, points: Tensor, counts: Tensor, limit: int) -> Tensor:
    """Choose up to `limit` of `points` (L, D), and return their indices in order.

    This is a pivoted Cholesky factorisation. Each step takes the point whose value the earlier
    ones leave most uncertain, weighted by the number of clients that hold it.
    """
    variance = prior.variance(points).reshape(-1, len(points))
    scale = variance.mean(1, keepdim=True)
    remaining = variance.clone()
    columns = points.new_zeros(len(variance), limit, len(points))
    chosen: list[int] = []
    for step in range(limit):
        score = (remaining / scale).sum(0) * counts
        score[chosen] = -torch.inf
        chosen.append(best := int(score.argmax()))
        column = prior.covariance(points[best, None], points).reshape(-1, 1, len(points))
        column = (column - columns[:, None, :step, best] @ columns[:, :step])[:, 0]
        columns[:, step] = column / (remaining[:, best, None] + 1e-10 * scale).sqrt()
        remaining = (remaining - columns[:, step] ** 2).clamp_min(0)
    return torch.tensor(sorted(chosen), device=points.device)
