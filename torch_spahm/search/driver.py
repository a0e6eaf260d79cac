"""The search: several starts on a few clients, then the best of them on all, to a fixed point."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from torch_spahm.families.base import Family, Learner
from torch_spahm.prior import BetaBernoulli, BlockPrior
from torch_spahm.search.clients import Clients, Indices
from torch_spahm.search.dissolve import dissolve
from torch_spahm.search.merge import merge
from torch_spahm.search.place import extend
from torch_spahm.search.rematch import rematch
from torch_spahm.search.split import split
from torch_spahm.search.state import State

Move = Callable[[State], State]

MOVES: Sequence[Move] = (merge, split, dissolve)

_PILOT_CLIENTS = 24
_PILOT_ATOMS = 500
_SETTLED = 0.1


@dataclass(frozen=True)
class Search:
    """One problem: the clients, what may be learned, and how long to climb."""

    clients: Clients
    learner: Learner
    given: BetaBernoulli
    max_iterations: int

    def run(self, warm_labels: Indices | None = None) -> tuple[State, bool]:
        """Return the best state found, and whether no move improves it."""
        if warm_labels is None:
            state = extend(self._pilot(), self.clients, growth=2)
        else:
            state = self._state(self.clients, warm_labels, self.learner.starts[0])
        state, converged = self.climb(state)
        alone = np.arange(len(state.labels))
        apart = self._refit(self._state(self.clients, alone, state.family))
        if state.log_joint < apart.log_joint + self._cost_of_sharing():
            return apart, True
        return state, converged

    def climb(self, state: State) -> tuple[State, bool]:
        """Refit, rematch and try each non-local move in turn, until none of them helps."""
        for _ in range(self.max_iterations):
            start = self._refit(state)
            state = merge(rematch(start))
            if state is start:
                state = dissolve(split(state))
            if state is start:
                return state, True
        return state, False

    def _pilot(self) -> State:
        clients = self.clients
        size = max(_PILOT_CLIENTS, int(np.searchsorted(clients.offsets, _PILOT_ATOMS)))
        pilot = clients.between(0, min(size, len(clients)))
        results = [self.climb(self._place(pilot, family))[0] for family in self.learner.starts]
        return max(results, key=lambda state: state.log_joint)

    def _place(self, clients: Clients, family: Family) -> State:
        first = clients.between(0, 1)
        return extend(self._state(first, np.arange(first.sizes[0]), family), clients, growth=0.5)

    def _state(self, clients: Clients, labels: Indices, family: Family) -> State:
        mass = self.given.mass or float(self.clients.sizes.mean())
        prior = BlockPrior.tabulate(self.given.concentration or 1.0, mass, len(clients))
        return State.of(clients, labels, family, prior)

    def _refit(self, state: State) -> State:
        return state.refit(self.learner, self.given)

    def _cost_of_sharing(self) -> float:
        cost = float(self.learner.num_noise_parameters)
        if cost and self.given.concentration is None:
            sizes = self.clients.sizes
            spread = sizes.var() + 1 / (2 * np.pi)
            cost += max(0, (len(sizes) - 1) / 2 * np.log(sizes.mean() / spread))
        return cost
