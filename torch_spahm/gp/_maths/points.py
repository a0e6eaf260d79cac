"""Where the fused inducing points lie, and which of them are kept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.fusion import Fusion
from torch_spahm.gp._maths.linalg import diagonal, solve_lower
from torch_spahm.gp._maths.posterior import Basis
from torch_spahm.gp._maths.prior import Prior

_MOST_PROBES = 1024
_MOST_CANDIDATES = 2048
_SHORTLIST = 128  # small enough to stay in a CPU's cache
_PATIENCE = 0.5
_JITTER = 1e-10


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
    Among many points, it settles for one that removes about half as much, from a shortlist.
    `known` (*tasks, K, L) is the points' features in a basis that has been chosen already.
    """
    variance = prior.variance(points).reshape(-1, len(points))
    tasks, scale = len(variance), variance.mean(1, keepdim=True)
    probes = slice(None, None, -(-len(points) // _MOST_PROBES))
    weights = counts[probes].to(points.dtype).sqrt()
    shared = prior.covariance(points, points[probes]).reshape(tasks, len(points), -1) * weights
    columns = new = (
        variance[:, None][:, :0] if known is None else known.reshape(tasks, -1, len(points))
    )

    def left_between(rows: Tensor, others: Tensor | slice) -> Tensor:
        whole = prior.covariance(points[rows], points[others]).reshape(tasks, len(rows), -1)
        return whole - columns[..., rows].mT @ columns[..., others]

    chosen = counts.new_zeros(0, dtype=torch.int64)
    while (wanted := min(limit, len(points)) - len(chosen)) > 0:
        variance = (variance - new.square().sum(1)).clamp_min(0)
        shared.baddbmm_(new.mT, new[..., probes] * weights, alpha=-1)
        scores = _scores(shared, variance, scale).index_fill_(0, chosen, -torch.inf)
        values, best = scores.topk(min(_SHORTLIST, len(points) - len(chosen)))
        # Scores seldom rise, so the rest can wait until the shortlist's have fallen below theirs.
        rival = float(values[-1]) * _PATIENCE if len(best) == _SHORTLIST else -1.0
        picks, lower = _pivot(shared[:, best], left_between(best, best), scale, wanted, rival)
        new = solve_lower(lower, left_between(best[picks], slice(None)))
        chosen, columns = torch.cat([chosen, best[picks]]), torch.cat([columns, new], dim=1)
    return chosen.sort().values


def _pivot(
    shared: Tensor, among: Tensor, scale: Tensor, most: int, rival: float
) -> tuple[list[int], Tensor]:
    """Pick up to `most` of S points, until none scores above `rival`. Both matrices are used up.

    `shared` (T, S, P) and `among` (T, S, S) are the points' covariances with the probes and with
    each other. Also return the Cholesky factor among the K picks, (T, K, K).
    """
    picks: list[int] = []
    columns = []
    while len(picks) < min(most, among.shape[-1]):
        scores = _scores(shared, variance := diagonal(among).clamp_min(0), scale)
        scores[picks] = -torch.inf
        if scores[best := int(scores.argmax())] < rival and picks:
            break
        root = (variance[:, best, None] + _JITTER * scale).sqrt()
        column = among[:, best] / root
        shared.baddbmm_(column[..., None], (shared[:, best] / root)[:, None], alpha=-1)
        among.baddbmm_(column[..., None], column[:, None], alpha=-1)
        column[:, best] = root[:, 0]
        picks.append(best)
        columns.append(column)
    return picks, torch.stack(columns, dim=-1)[:, picks].tril()


def _scores(shared: Tensor, variance: Tensor, scale: Tensor) -> Tensor:
    """Return the variance that each point would remove at the probes, over all the tasks."""
    removed = torch.linalg.vector_norm(shared, dim=-1) ** 2 / (variance + _JITTER * scale)
    return (removed / scale).sum(0)
