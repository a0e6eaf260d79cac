"""Where the fused inducing points lie, and which of them are kept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.fusion import Fusion
from torch_spahm.gp._linalg import solve_lower
from torch_spahm.gp._posterior import Basis
from torch_spahm.gp._prior import Prior

_MOST_PROBES = 1024
_MOST_CANDIDATES = 2048


def member_means(fusion: Fusion, local_atoms: Sequence[Tensor]) -> Tensor:
    """Return the plain average of each global atom's copies, (L, D).

    The matcher's own estimate shrinks towards the centre of all points, which would carry a
    remote client's points, and their values, to where no client has rows.
    """
    copies = torch.cat(list(local_atoms))
    totals = sum_by_label(copies, torch.cat(fusion.assignments), len(fusion.counts))
    return totals / fusion.counts[:, None]


def enlarged(prior: Prior, points: Tensor, candidates: Tensor, size: int) -> Tensor:
    """Add to `points` (L, D) until there are `size`, each where the prior is least explained.

    The choice is among `candidates` (C, D), and points part of the way from one to another.
    """
    count = size - len(points)
    if count <= 0:
        return points
    random = torch.Generator().manual_seed(0)
    pool = torch.cat([points, candidates])
    pool = pool[torch.randperm(len(pool), generator=random)[:_MOST_CANDIDATES]]
    ends = pool[torch.randint(len(pool), (2, 2 * count), generator=random)]
    share = torch.rand(2 * count, 1, generator=random, dtype=pool.dtype).to(pool.device) / 3
    pool = torch.cat([pool, ends[0].lerp(ends[1], share)])
    known = solve_lower(Basis(prior, points).lower, prior.covariance(points, pool))
    each = torch.ones(len(pool), device=pool.device)
    return torch.cat([points, pool[most_informative(prior, pool, each, count, known)]])


def most_informative(
    prior: Prior, points: Tensor, counts: Tensor, limit: int, known: Tensor | None = None
) -> Tensor:
    """Choose up to `limit` of `points` (L, D), and return their indices in order.

    This is a pivoted Cholesky factorisation. Each step takes the point that removes the most of
    the variance left at all the points, each weighted by the number of clients that hold it.
    `known` (*tasks, K, L) is the points' features in a basis that has been chosen already.
    """
    variance = prior.variance(points).reshape(-1, len(points))
    scale = variance.mean(1, keepdim=True)
    probes = slice(None, None, -(-len(points) // _MOST_PROBES))
    weights = counts[probes].to(points.dtype).sqrt()
    shared = prior.covariance(points, points[probes]).reshape(len(variance), len(points), -1)
    shared, remaining = shared.clone(), variance.clone()
    known = (
        variance[:, None][:, :0] if known is None else known.reshape(len(scale), -1, len(points))
    )
    shared -= known.mT @ known[..., probes]
    shared *= weights
    remaining = (remaining - known.square().sum(1)).clamp_min(0)
    columns = torch.cat([known, points.new_zeros(len(variance), limit, len(points))], dim=1)
    chosen: list[int] = []
    for step in range(known.shape[1], columns.shape[1]):
        pivots = remaining + 1e-10 * scale
        score = (torch.linalg.vector_norm(shared, dim=-1) ** 2 / pivots / scale).sum(0)
        score[chosen] = -torch.inf
        chosen.append(best := int(score.argmax()))
        column = prior.covariance(points[best, None], points).reshape(-1, 1, len(points))
        column = (column - columns[:, None, :step, best] @ columns[:, :step])[:, 0]
        columns[:, step] = column = column / pivots[:, best, None].sqrt()
        remaining = (remaining - column**2).clamp_min(0)
        shared.baddbmm_(column[:, :, None], column[:, None, probes] * weights, alpha=-1)
    return torch.tensor(sorted(chosen), device=points.device)
