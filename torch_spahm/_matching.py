"""From checked atoms to their labels: all that happens around the search."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families import Family
from torch_spahm.prior import BetaBernoulli, BlockPrior
from torch_spahm.search.clients import Clients, Indices, send, take, to_host
from torch_spahm.search.driver import Search
from torch_spahm.search.order import canonical_rows, shuffled_rows
from torch_spahm.search.state import State, open_blocks


@dataclass(frozen=True)
class Matching:
    """The final state, the labels in the user's order, (N,), and the global atoms, (L, D).

    `tail_cost` is the log joint that was given up by widening the noise.
    """

    state: State
    labels: Indices
    atoms: Tensor
    converged: bool
    tail_cost: float


def find_matching(
    atoms: Tensor,
    sizes: Indices,
    family: Family,
    given: BetaBernoulli,
    seed: int,
    max_iterations: int,
    warm_labels: Indices | None,
) -> Matching:
    """Match the stacked atoms, (N, D), of clients with these `sizes`, (J,)."""

    def with_empty_clients(occupied: Indices) -> Indices:
        return np.pad(occupied, (0, len(sizes) - len(occupied)))

    rows, sorted_sizes = canonical_rows(atoms, np.repeat(np.arange(len(sizes)), sizes))
    owners = np.repeat(np.arange(len(sorted_sizes)), sorted_sizes)
    table = take(atoms, rows)
    outlier = to_host(family._outliers(table))
    kept = rows
    if outlier.any():
        kept, owners = rows[~outlier], owners[~outlier]
        table = take(atoms, kept)

    # What is learned from must not depend on the seed, so the clients are shuffled after it.
    learner = family._learner(table, send(owners, atoms))
    kept_sizes = np.bincount(owners)
    rng = np.random.default_rng(seed)
    shuffle, kept_sizes = shuffled_rows(kept_sizes[kept_sizes > 0], rng)
    kept = kept[shuffle]
    del table
    clients = Clients(
        learner.starts[0].statistics(take(atoms, kept)), with_empty_clients(kept_sizes)
    )
    search = Search(clients, learner, given, max_iterations, rng)
    # Autograd's bookkeeping is up to a tenth of a small search's time.
    with nullcontext() if learner.may_use_autograd else torch.inference_mode():
        found, converged = search.run(None if warm_labels is None else warm_labels[kept])
        peak = found.log_joint
        if converged:
            found, converged = search.allow_for_tails(found)
    tail_cost = max(0.0, peak - found.log_joint)

    family = learner.finish(found.family, found.blocks)
    labels = np.full(len(atoms), -1)
    labels[kept] = found.labels
    labels = _most_shared_first(open_blocks(labels, len(found.counts)), rows)
    prior = BlockPrior.fit(given, np.bincount(labels), len(sizes))
    del search, clients, found
    # Summed in canonical order, the result is the same to the last bit for any order of input.
    clients = Clients(family.statistics(take(atoms, rows)), with_empty_clients(sorted_sizes))
    state = State.of(clients, labels[rows], family, prior)
    estimates = family.estimate(state.blocks)
    if outlier.any():
        # The prior was fitted without the outliers, so it has no say in where they are.
        estimates[send(labels[rows[outlier]], atoms)] = family._alone(take(atoms, rows[outlier]))
    return Matching(state, labels, estimates, converged, tail_cost)


def _most_shared_first(labels: Indices, canonical: Indices) -> Indices:
    """Renumber the blocks by falling size, and then by their first atom in canonical order."""
    counts = np.bincount(labels)
    first = np.full(len(counts), len(labels))
    np.minimum.at(first, labels[canonical], np.arange(len(labels)))
    return np.argsort(np.lexsort((first, -counts)))[labels]
