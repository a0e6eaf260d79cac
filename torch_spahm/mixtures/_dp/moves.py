"""The local moves. Each returns a likelier partition, or else the very one that it was given."""

import torch
from torch import Tensor

from torch_spahm.mixtures._dp.partition import Partition
from torch_spahm.search.climb import climb

_DOUBTFUL_ROWS = 2048
_MISFITS = 32
_COMPANIONS = 12
_CHUNK_VALUES = 2**22


def merge(state: Partition) -> Partition:
    """Join the best pair of clusters, again and again while that gains."""
    if (count := len(state.blocks)) == 1:
        return state
    process, blocks, terms = state.process, state.blocks.clone(), state.terms.clone()
    step = max(1, _CHUNK_VALUES // blocks.numel())
    joined = torch.cat([process.terms(part[:, None] + blocks) for part in blocks.split(step)])
    gains = (joined - terms[:, None] - terms).fill_diagonal_(-torch.inf)
    leaders = clusters = torch.arange(count, device=blocks.device)
    while gains.max() > state.tolerance:
        kept, gone = divmod(int(gains.argmax()), count)
        leaders = torch.where(leaders == gone, kept, leaders)
        blocks[kept] += blocks[gone]
        terms[kept] += terms[gone] + gains[kept, gone]
        fresh = process.terms(blocks[kept] + blocks) - terms[kept] - terms
        fresh[(leaders != clusters) | (clusters == kept)] = -torch.inf
        gains[gone], gains[:, gone] = -torch.inf, -torch.inf
        gains[kept], gains[:, kept] = fresh, fresh
    if leaders is clusters:
        return state
    return state.better_of(state.relabelled(leaders[state.labels]))


def reassign(state: Partition) -> Partition:
    """Move rows to the clusters that suit them best, which may be new ones.

    Each gain holds for one row moving alone. All move at once if that helps, or else the better
    half of them, and so on down to the single best, which must help.
    """
    own = state.labels[:, None]
    best, targets = state.attraction.scatter(1, own, -torch.inf).max(1)
    gains = best - state.attraction.gather(1, own).squeeze(1)
    # A row flatters the cluster that it is in, by about 1/n. That is undone where it may matter.
    doubt = gains * state.blocks[state.labels, 0]
    doubtful = doubt.topk(min(_DOUBTFUL_ROWS, len(doubt))).indices
    gains[doubtful] = best[doubtful] - _attraction_without(state, doubtful)

    movers = (gains > state.tolerance).nonzero().squeeze(1)
    movers = movers[gains[movers].argsort(descending=True)]
    while len(movers):
        moved = state.relabelled(state.labels.index_put((movers,), targets[movers]))
        if state.better_of(moved) is moved:
            return moved
        movers = movers[: len(movers) // 2]
    return state


def _attraction_without(state: Partition, chosen: Tensor) -> Tensor:
    """Return how much each chosen row's own cluster would attract it, had it not been there."""
    family, labels = state.process.family, state.labels[chosen]
    marginals = family.log_marginal(state.blocks)
    found = []
    step = max(1, _CHUNK_VALUES // state.rows.shape[1])
    for rows, own in zip(chosen.split(step), labels.split(step), strict=True):
        rest = state.blocks[own] - state.rows[rows]
        predictive = marginals[own] - family.log_marginal(rest)
        found.append(predictive + state.process.log_seats(rest[:, 0]))
    return torch.cat(found)


def gather(state: Partition) -> Partition:
    """Open a cluster for a misfit and its likeliest companions, none of which would go alone."""
    process, rows, labels = state.process, state.rows, state.labels
    own = state.attraction.gather(1, labels[:, None]).squeeze(1)
    seeds = (state.attraction[:, -1] - own).topk(min(_MISFITS, len(own))).indices
    appeal = process.attraction(rows, rows[seeds]) - own[:, None]
    groups = appeal.T.topk(min(_COMPANIONS, len(own))).indices

    # Each group's rows leave in turn, so that the gain of every first few is a running sum.
    taken, sources = rows[groups], labels[groups]
    same_source = (sources[:, :, None] == sources[:, None, :]).tril().to(rows)
    rest = state.blocks[sources] - same_source @ taken
    after = torch.where(rest[..., 0] > 0, process.terms(rest), 0)
    gains = (after - process.terms(rest + taken)).cumsum(1) + process.terms(taken.cumsum(1))
    if gains.max() <= state.tolerance:
        return state
    group, last = divmod(int(gains.argmax()), gains.shape[1])
    opened = labels.index_fill(0, groups[group, : last + 1], len(state.blocks))
    return state.better_of(state.relabelled(opened))


def settle(state: Partition, max_steps: int) -> Partition:
    """Merge and reassign until neither helps, or for `max_steps`."""
    return climb(state, merge, [reassign], max_steps)[0]
