"""The search: a few starts on a few clients, then the best of them on all, to a fixed point."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from torch_spahm.prior import BetaBernoulli, BlockPrior
from torch_spahm.search import moves
from torch_spahm.search.arrays import Indices, to_host
from torch_spahm.search.clients import Clients
from torch_spahm.search.climb import climb
from torch_spahm.search.combine import combine
from torch_spahm.search.likelihoods.base import Likelihood
from torch_spahm.search.likelihoods.plain import Learner
from torch_spahm.search.nearest import is_indexed
from torch_spahm.search.place import place
from torch_spahm.search.resize import resize
from torch_spahm.search.state import State
from torch_spahm.search.sweep import Sweep, drift
from torch_spahm.search.transfer import Appraisal, Proposals

_PILOT_CLIENTS = 16
_PILOT_ATOMS = 500
_PILOT_STEPS = 2
_SMALL_PROBLEM = 200
_PATIENCE = 3  # steps like the last, within which a climb has to catch up
_BEYOND_CHANCE = 5.0


@dataclass(frozen=True)
class Search:
    """One problem: the clients, with the empty ones last, and what may be learned.

    Attributes:
        starts: The likelihood of all atoms at each first guess at the noise, the likeliest first.
    """

    clients: Clients
    starts: Sequence[Likelihood]
    learner: Learner
    given: BetaBernoulli
    max_iterations: int
    rng: np.random.Generator
    sweep: Sweep = field(default_factory=Sweep)
    _apart: dict[int, State] = field(default_factory=dict)  # by the number of atoms

    def run(self, restarts: int, warm_labels: Indices | None = None) -> tuple[State, bool]:
        """Return the best state found, and whether its climb came to an end."""
        state, converged = self._warm(warm_labels) or self._cold()
        for _ in range(restarts if converged else 0):
            state, converged = self._restart(state)
        if is_indexed(state.likelihood, state.blocks) and converged:
            certified = Sweep(self.sweep.width, exhaustive=True)(state)
            state, converged = (state, True) if certified is state else self.climb(certified)
        return state, converged

    def at_count(self, state: State, count: int) -> tuple[State, bool]:
        """Climb among the partitions that have `count` blocks, from the nearest to `state`."""
        return replace(self, sweep=Sweep(keep_count=True)).climb(resize(state, count, self.given))

    def climb(
        self, start: State, steps: int | None = None, refit: bool = True
    ) -> tuple[State, bool]:
        """Sweep and refit until that gains next to nothing. Also return whether it came to that."""

        def fit(state: State) -> State:
            if not refit or state is start:
                return state
            fitted = state.refit(self.given)
            # While a fit gains much, the next may too, and it costs no more than a sweep.
            is_far = fitted.log_joint > state.log_joint + drift(state)
            return fitted.refit(self.given) if is_far and fitted.likelihood.has_latents else fitted

        steps = min(steps or self.max_iterations, self.max_iterations)
        state, _, converged = climb(start, fit, [self.sweep], steps)
        return state, converged

    def _warm(self, labels: Indices | None) -> tuple[State, bool] | None:
        if labels is None or np.mean(labels >= 0) <= 0.5:
            return None
        state, converged = self.climb(self._fitted(self.clients, labels, self.starts[0]))
        return (state, converged) if self._unless_chance(state) is state else None

    def _cold(self) -> tuple[State, bool]:
        clients, sweep = self.clients, self.sweep
        size = max(_PILOT_CLIENTS, int(np.searchsorted(clients.offsets, _PILOT_ATOMS)))
        occupied = int(np.count_nonzero(clients.sizes))
        pilot = clients.first(size) if size < occupied else clients
        state, converged = self._pilot(pilot)
        if (chosen := self._unless_chance(state)) is not state:
            # The noise that it learned is that of strangers, but copies may yet be few and close.
            return self._sparse() if clients.num_atoms > _SMALL_PROBLEM else (chosen, True)
        if pilot is not clients:
            likelihood, order = state.likelihood.first(clients.num_atoms), np.arange(size, occupied)
            state, sweep.width = place(clients, likelihood, state.prior, order, state, sweep.width)
            state, converged = state.fitted(self.given), False
        is_rough = pilot is clients or clients.num_atoms > 2 * pilot.num_atoms
        if not converged and is_rough and state.likelihood.has_latents:
            # The first fit is biased by the tails that newcomers are allowed. A sweep costs more.
            state = state.refit(self.given)
        return (state, True) if converged else self.climb(state)

    def _sparse(self) -> tuple[State, bool]:
        """Search from the second, cautious guess at the noise, while it may yet beat chance."""
        start = self.starts[min(1, len(self.starts) - 1)]
        state = self._place(self.clients, start, self._first_prior(self.clients)).fitted(self.given)
        while (chosen := self._unless_chance(state)) is not state:
            before, (state, converged) = state, self.climb(state, 1)
            state = state.refit(self.given)
            rise = state.log_joint - before.log_joint
            if converged or state.log_joint + _PATIENCE * rise < chosen.log_joint:
                return self._unless_chance(state), True
        return self.climb(state)

    def _pilot(self, clients: Clients) -> tuple[State, bool]:
        """Return the best start on these first clients, and whether its climb came to an end."""
        found: list[tuple[State, bool]] = []
        is_small = clients.num_atoms <= _SMALL_PROBLEM
        for start in self.starts:
            placed = self._place(
                clients, start.first(clients.num_atoms), self._first_prior(clients)
            )
            found.append(self.climb(placed.fitted(self.given), None if is_small else _PILOT_STEPS))
            if not is_small or any(found[-1][0].has_partition_of(top) for top, _ in found[:-1]):
                break
        state, converged = max(found, key=lambda each: self._evidence(each[0]))
        # With few atoms, the hyperparameters bend to a surplus block until no move can remove it.
        while is_small and converged and len(state.counts) > clients.sizes.max():
            fewer, ended = self.at_count(state, len(state.counts) - 1)
            if not ended or self._evidence(fewer) <= self._evidence(state):
                break
            state = fewer
        return state, converged

    def _evidence(self, state: State) -> float:
        """Return the log joint less Schwarz's price for the priors, which are fitted to L atoms."""
        if count := self.learner.num_prior_parameters:  # a given family cannot bend to a partition
            count += (self.given.concentration is None) + (self.given.mass is None)
        return state.log_joint - count / 2 * np.log(len(state.counts))

    def _restart(self, best: State) -> tuple[State, bool]:
        """Climb again from far away, and keep whatever parts come out better."""
        halves = Proposals.by_block(best, moves.split(best, self.sweep.options(best), every=True))
        rivals = [self._place(best.clients, best.likelihood, best.prior)]
        if len(halves.rows):
            appraisal = Appraisal(best, halves)
            rivals.append(appraisal.carry_out(appraisal.in_use))
        for rival in rivals:
            best = combine(best, self.climb(rival, refit=False)[0])
        return self.climb(best.refit(self.given))

    def _place(self, clients: Clients, likelihood: Likelihood, prior: BlockPrior) -> State:
        order = self.rng.permutation(np.count_nonzero(clients.sizes))
        state, self.sweep.width = place(clients, likelihood, prior, order)
        return state

    def _fitted(self, clients: Clients, labels: Indices, likelihood: Likelihood) -> State:
        return State.of(clients, likelihood, self._first_prior(clients), labels).fitted(self.given)

    def _first_prior(self, clients: Clients) -> BlockPrior:
        mass = self.given.mass or float(clients.sizes.mean())
        return BlockPrior.tabulate(self.given.concentration or 1.0, mass, len(clients))

    def _unless_chance(self, state: State) -> State:
        """Return `state`, or else all its atoms apart if chance would explain its matches.

        Learning the noise flatters a matching by about a nat for each parameter (Akaike's
        correction). Learning α does so when the clients' sizes vary less than Poisson counts,
        which only shows that they were set by hand.
        """
        # The nearest of N strangers fits an atom by about log N nats more than the prior does.
        if state.typical_fit() > np.log(len(state.labels)) + _BEYOND_CHANCE:
            return state
        cost = float(self.learner.num_noise_parameters)
        if cost and self.given.concentration is None:
            sizes = state.clients.sizes
            evenness = sizes.mean() / (sizes.var() + 1 / (2 * np.pi))
            cost += (len(sizes) - 1) / 2 * np.log(max(evenness, 1))
        clients, alone = state.clients, np.arange(len(state.labels))
        start = self.starts[0].first(clients.num_atoms)
        if len(alone) not in self._apart:
            self._apart[len(alone)] = self._fitted(clients, alone, start)
        apart = self._apart[len(alone)]
        # A few clusters in many columns are also a few factors. They are read as clusters.
        if state.log_joint < apart.log_joint + cost and (simpler := start.simpler()):
            shared, unshared = (
                self._fitted(clients, each, simpler) for each in (to_host(state.labels), alone)
            )
            if shared.log_joint >= unshared.log_joint + cost:
                return state
        return state if state.log_joint >= apart.log_joint + cost else apart
