"""From checked atoms to their labels: all that happens around the search."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.families import Family
from torch_spahm.prior import BetaBernoulli, BlockPrior
from torch_spahm.search import place, strays
from torch_spahm.search.arrays import Floats, Indices, arange, fetch, select, send, take, to_host
from torch_spahm.search.candidates import Options
from torch_spahm.search.clients import Clients
from torch_spahm.search.confidence import confidence
from torch_spahm.search.driver import Search
from torch_spahm.search.likelihoods.dispatch import learner_for, likelihood_of
from torch_spahm.search.likelihoods.plain import Learner
from torch_spahm.search.order import canonical_order
from torch_spahm.search.screening import Roles, screen
from torch_spahm.search.state import State, open_blocks

_THREAD_POOLS = ThreadpoolController()  # finding them takes longer than a small search


@dataclass(frozen=True)
class Settings:
    """The arguments of `fuse` that the search reads."""

    family: Family
    prior: BetaBernoulli
    seed: int
    max_iterations: int
    restarts: int
    num_atoms: int | None


@dataclass(frozen=True)
class Matching:
    """N local atoms in L blocks.

    Attributes:
        labels: (N,) each atom's block.
        confidence: (N,) the probability of that.
        family: With every value learned.
        blocks: (L, S) in the statistics of `family`.
        atoms: (L, D) the global atoms.
        log_likelihood: The log joint, less the prior of the partition.
    """

    labels: Indices
    confidence: Floats
    family: Family
    blocks: Tensor
    atoms: Tensor
    log_likelihood: float
    converged: bool


def find_matching(
    atoms: Tensor, sizes: Indices, settings: Settings, warm_labels: Indices | None
) -> Matching:
    """Match the stacked atoms, (N, D), of clients with these `sizes`, (J,).

    All the work is done in an order that the values alone decide, so the result is the same to the
    last bit for any order of input. The blocks come back with the most shared first.
    """
    rows, clients, ranks = canonical_order(atoms, Clients(sizes))
    table = take(atoms, rows)
    warm_labels = None if warm_labels is None else warm_labels[rows]
    num_empty = len(sizes) - len(clients)
    # NumPy's matrices are small here, and its idle threads would spin on the cores of torch's.
    with _THREAD_POOLS.select(internal_api="openblas").limit(limits=1):
        found = _match_sorted(table, clients, ranks, num_empty, settings, warm_labels)

    counts = np.bincount(found.labels)
    first = np.unique(found.labels, return_index=True)[1]
    order, back = np.lexsort((first, -counts)), np.argsort(rows)
    return replace(
        found,
        labels=np.argsort(order)[found.labels[back]],
        confidence=found.confidence[back],
        blocks=take(found.blocks, order),
        atoms=take(found.atoms, order),
    )


def match_newcomers(
    atoms: Tensor,
    clients: Clients,
    family: Family,
    blocks: Tensor,
    counts: Indices,
    prior: BlockPrior,
) -> tuple[Indices, Floats]:
    """Match each client alone to a `Matching`'s blocks. Return labels, or -1, and confidence."""
    likelihood = likelihood_of(family, atoms, clients.sizes[clients.sizes > 0])
    hosts = likelihood.adopt(blocks)
    found = place.match(likelihood, clients, arange(len(atoms), hosts), hosts, counts, prior)
    return found.labels, confidence(clients.offsets, *found)


def _match_sorted(
    atoms: Tensor,
    clients: Clients,
    ranks: Indices,
    num_empty: int,
    settings: Settings,
    warm_labels: Indices | None,
) -> Matching:
    """Search without the atoms that would spoil what is learned, and then add those."""
    roles, learner = screen(atoms, clients, ranks, settings.family)
    kept = roles.kept
    if kept.all():
        return _search(atoms, clients, num_empty, learner, settings, warm_labels)
    warm_labels = None if warm_labels is None else warm_labels[kept]
    free = replace(settings, num_atoms=None)
    core = _search(select(atoms, kept), clients.only(kept), num_empty, learner, free, warm_labels)
    found = _add_the_rest(core, atoms, clients, ranks, roles, free)
    if settings.num_atoms in (None, len(found.atoms)):
        return found

    # Any atom may have to give way, so all take part, under what was learned without these.
    learner = learner_for(core.family, atoms, send(clients.owners, atoms))
    found = _search(atoms, clients, num_empty, learner, settings, found.labels)
    alone = (roles.far | roles.outlier) & (np.bincount(found.labels)[found.labels] == 1)
    found.atoms[send(found.labels[alone], atoms)] = strays.estimate_alone(
        core.family, select(atoms, alone)
    )
    return found


def _search(
    atoms: Tensor,
    clients: Clients,
    num_empty: int,
    learner: Learner,
    settings: Settings,
    labels: Indices | None,
) -> Matching:
    """Match all these atoms, perhaps from earlier `labels`, (N,)."""
    # What is learned from must not depend on the seed, so the clients are shuffled after it.
    rng = np.random.default_rng(settings.seed)
    order = rng.permutation(len(clients))
    rows, sizes = clients.rows_of(order), clients.sizes[order]
    table, labels = take(atoms, rows), None if labels is None else labels[rows]
    search = Search(
        Clients(np.append(sizes, np.zeros(num_empty, dtype=np.int64))),
        [learner.likelihood(start, table, sizes) for start in learner.starts],
        learner,
        settings.prior,
        settings.max_iterations,
        rng,
    )
    state, converged = search.run(settings.restarts, labels)
    if settings.num_atoms is not None and settings.num_atoms != len(state.counts):
        state, converged = search.at_count(state, settings.num_atoms)
    # Where all is put down to chance, no noise is learned under which anything could match.
    is_chance = learner.num_noise_parameters and len(state.counts) == len(rows)
    sureness = np.ones(len(rows)) if is_chance else _confidence(state, search.sweep.options(state))
    back = np.empty_like(rows)
    back[rows] = np.arange(len(rows))
    family, blocks, log_likelihood = state.likelihood.finish(
        state.statistics, state.labels, state.blocks
    )
    estimates = family.estimate(blocks)
    return Matching(
        to_host(state.labels)[back],
        sureness[back],
        family,
        blocks,
        estimates,
        log_likelihood,
        converged,
    )


def _confidence(state: State, options: Options) -> Floats:
    sizes, blocks, gains = fetch(state.block_sizes, options.blocks, options.gains)
    return confidence(state.clients.offsets, blocks, gains, np.where(sizes > 1, 0, -1))


def _add_the_rest(
    core: Matching,
    atoms: Tensor,
    clients: Clients,
    ranks: Indices,
    roles: Roles,
    settings: Settings,
) -> Matching:
    """Extend the matching of the kept atoms to all, (N, D), at its own hyperparameters."""
    family, kept, counts = core.family, roles.kept, np.bincount(core.labels)
    labels, sureness = np.full(len(atoms), -1), np.ones(len(atoms))
    labels[kept], sureness[kept] = core.labels, core.confidence
    if (late := roles.far | roles.near_repeat).any():
        prior = BlockPrior.fit(settings.prior, counts, len(clients.only(kept)) + 1)
        labels[late], sureness[late] = match_newcomers(
            select(atoms, late), clients.only(late), family, core.blocks, counts, prior
        )
    # The prior was fitted without the remaining atoms, so it has no say in where they are.
    new_atoms, converged = [], core.converged
    if len(apart := clients.only(remote := roles.far & (labels < 0))) > 1:
        own = _match_sorted(select(atoms, remote), apart, ranks[remote], 0, settings, None)
        labels[remote], sureness[remote] = len(counts) + own.labels, own.confidence
        new_atoms, converged = [own.atoms], converged and own.converged
    is_original = roles.originals == np.arange(len(atoms))
    new_atoms.append(strays.estimate_alone(family, select(atoms, is_original & (labels < 0))))
    labels[is_original] = open_blocks(labels[is_original], labels.max() + 1)
    labels, sureness = labels[roles.originals], sureness[roles.originals]

    blocks = sum_by_label(family.statistics(select(atoms, ~kept)), labels[~kept], labels.max() + 1)
    blocks[: len(counts)] += core.blocks
    rise = float(family.log_marginal(blocks).sum() - family.log_marginal(core.blocks).sum())
    estimates = torch.cat([family.estimate(blocks[: len(counts)]), *new_atoms])
    return Matching(
        labels, sureness, family, blocks, estimates, core.log_likelihood + rise, converged
    )
