"""The search: several starts on a few clients, then the best of them on all, to a fixed point."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from torch_spahm.families.base import Family, Learner
from torch_spahm.prior import BetaBernoulli, BlockPrior
from torch_spahm.search.clients import Clients, Indices, send
from torch_spahm.search.climb import climb
from torch_spahm.search.combine import combine
from torch_spahm.search.dissolve import dissolve
from torch_spahm.search.merge import merge
from torch_spahm.search.place import extend, place
from torch_spahm.search.rematch import rematch
from torch_spahm.search.split import shatter, split
from torch_spahm.search.state import State

_PILOT_CLIENTS = 16
_PILOT_ATOMS = 500
_DISPUTED_SHARE = 0.05
_SMALL_PROBLEM = 200
_ESCAPES = 2


@dataclass(frozen=True)
class Search:
    """One problem: the clients, with the empty ones last, and what may be learned."""

    clients: Clients
    learner: Learner
    given: BetaBernoulli
    max_iterations: int
    rng: np.random.Generator

    def run(self, warm_labels: Indices | None = None) -> tuple[State, bool]:
        """Return the best state found, and whether no move improves it."""
        if warm_labels is not None and np.mean(warm_labels >= 0) > 0.5:
            state, converged = self._climb(self._state(self.clients, warm_labels))
            if self._unless_chance(state) is state:
                return state, converged

        pilot, settled, disputed = self._pilot()
        clearly_shared = self._unless_chance(pilot) is pilot
        if settled and len(pilot.clients) == len(self.clients):
            state = dissolve(split(pilot))  # the only moves that the pilot has not tried
            state, converged = (pilot, True) if state is pilot else self._climb(state)
        else:
            state, converged = self._climb(extend(pilot, self.clients, growth=2))
        if converged and ((disputed and clearly_shared) or len(state.labels) <= _SMALL_PROBLEM):
            state, converged = self._escape(state)
        if clearly_shared or (chosen := self._unless_chance(state)) is state:
            return state, converged
        return chosen, True

    def allow_for_tails(self, state: State) -> tuple[State, bool]:
        """Climb again with as much noise as the copies call for, if that joins any blocks.

        Only once: wrong joins would look like still heavier tails, and so feed on themselves.
        """
        labels = send(state.labels, state.blocks)
        learner = self.learner.widened(state.family, self.clients.statistics, state.blocks, labels)
        if learner is None:
            return state, True
        wider = replace(self, learner=learner)
        joined, converged = wider._climb(replace(state, family=learner.starts[0]))
        return (joined, converged) if len(joined.counts) < len(state.counts) else (state, True)

    def _pilot(self) -> tuple[State, bool, bool]:
        """Try the starts on the first clients.

        Returns the best state, whether its climb ended, and whether the starts disagree. Unlike
        the trials of `fuse_likeliest`, these are guesses at one model's noise, and often converge.
        """
        size = max(_PILOT_CLIENTS, int(np.searchsorted(self.clients.offsets, _PILOT_ATOMS)))
        clients = self.clients.between(0, min(size, len(self.clients)))
        found: list[State] = []
        settled = True
        for family in self.learner.starts:
            placed = self._place(clients, family)
            state, ended = self._climb(placed, last_resorts=(), known=found)
            settled &= ended
            if any(state is earlier for earlier in found):
                break
            found.append(state)
            if _is_clear_cut(placed, state):
                break
        best = max(found, key=lambda state: state.log_joint)
        dispute = max(np.mean(state.leaders != best.leaders) for state in found)
        return best, settled, bool(dispute > _DISPUTED_SHARE)

    def _climb(
        self,
        state: State,
        last_resorts: Sequence[Callable[[State], State]] = (split, dissolve),
        known: Sequence[State] = (),
    ) -> tuple[State, bool]:
        """Refit and move until nothing helps, or until the partition is a `known` one."""

        def known_top(now: State) -> State | None:
            return next((top for top in known if np.array_equal(now.leaders, top.leaders)), None)

        refit = partial(State.refit, learner=self.learner, given=self.given)
        moves = (merge, rematch, *last_resorts)
        state, _, converged = climb(state, refit, moves, self.max_iterations, known_top)
        return state, converged

    def _escape(self, best: State) -> tuple[State, bool]:
        """Climb again from far away, and keep whatever parts come out better."""
        converged = True
        for _ in range(_ESCAPES):
            before = best
            for start in (rematch(shatter(best)), self._place(best.clients, best.family)):
                rival, _ = self._climb(start, known=[best])
                better, worse = sorted((best, rival), key=lambda state: -state.log_joint)
                if (combined := combine(better, worse)) is not best:
                    best, converged = self._climb(combined)
            if best.log_joint < before.log_joint + 0.01:
                break
        return best, converged

    def _place(self, clients: Clients, family: Family) -> State:
        occupied = np.count_nonzero(clients.sizes)
        order = np.append(self.rng.permutation(occupied), np.arange(occupied, len(clients)))
        return place(clients, family, self._first_prior(clients), order)

    def _state(self, clients: Clients, labels: Indices) -> State:
        return State.of(clients, labels, self.learner.starts[0], self._first_prior(clients))

    def _first_prior(self, clients: Clients) -> BlockPrior:
        mass = self.given.mass or float(clients.sizes.mean())
        return BlockPrior.tabulate(self.given.concentration or 1.0, mass, len(clients))

    def _unless_chance(self, state: State) -> State:
        """Return `state`, or else all its atoms apart if chance would explain its matches.

        Learning the noise flatters a matching by about a nat for each parameter (Akaike's
        correction). Learning α does so when the clients' sizes vary less than Poisson counts,
        which only shows that they were set by hand.
        """
        cost = float(self.learner.num_noise_parameters)
        if cost and self.given.concentration is None:
            sizes = state.clients.sizes
            evenness = sizes.mean() / (sizes.var() + 1 / (2 * np.pi))
            cost += (len(sizes) - 1) / 2 * np.log(max(evenness, 1))
        apart = self._state(state.clients, np.arange(len(state.labels)))
        apart = apart.refit(self.learner, self.given)
        return state if state.log_joint >= apart.log_joint + cost else apart


def _is_clear_cut(placed: State, climbed: State) -> bool:
    """Whether hundreds of atoms, mostly shared, were all placed beside their copies at once."""
    num_atoms = len(placed.labels)
    if num_atoms <= _SMALL_PROBLEM or 2 * len(climbed.counts) > num_atoms:
        return False
    return np.array_equal(climbed.labels, climbed.labels[placed.leaders])
