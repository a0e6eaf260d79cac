"""One sweep of all the moves, between two fits of the hyperparameters."""

import math
from dataclasses import dataclass

from torch_spahm.search import moves
from torch_spahm.search.candidates import USUAL_WIDTH, Candidates, Options, next_width
from torch_spahm.search.state import State
from torch_spahm.search.transfer import transfer

_NEGLIGIBLE_RISE = 2e-3  # nats an atom, times the root of its width, which is how gains spread
_ROUNDS = 3
_LARGEST_DISSOLVED = 12  # a larger block is worth giving up only for a twin, which a merge finds


@dataclass
class Sweep:
    """A move for `climb`, which remembers enough from call to call to spare itself work.

    Attributes:
        width: How many candidates the atoms need.
        keep_count: Whether the number of blocks has to stay.
        exhaustive: Whether to do without a spatial index.
    """

    width: int = USUAL_WIDTH
    keep_count: bool = False
    exhaustive: bool = False
    _settled: tuple[State, Candidates] | None = None

    def __call__(self, state: State) -> State:
        """Return a likelier state, or `state` if the last sweep settled and little has changed."""
        negligible = _NEGLIGIBLE_RISE * len(state.labels) * math.sqrt(state.blocks.shape[1])
        if (last := self._settled_at(state)) and state.log_joint < last[0].log_joint + negligible:
            return state
        candidates, keep = Candidates(state, self.width, self.exhaustive), self.keep_count
        for _ in range(_ROUNDS):
            before = state
            if not keep:
                state = transfer(state, moves.merge(state, candidates.at(state)), False, keep)
            state = transfer(state, moves.rematch(state, candidates.at(state), keep), True, keep)
            if state.log_joint < before.log_joint + negligible:
                break
        if not keep:
            options = candidates.at(state)
            self.width = next_width(options.gains, state.counts[state.labels] == 1, self.width)
            rivals = moves.dissolve(state, options, _LARGEST_DISSOLVED), moves.split(state, options)
            state = transfer(state, moves.either(*rivals, len(state.counts)), False, keep)
        settled = state.log_joint < before.log_joint + negligible
        self._settled = (state, candidates) if settled else None
        return state

    def options(self, state: State) -> Options:
        """Return the options in `state`, from the last sweep's candidates if it settled there."""
        if last := self._settled_at(state):
            return last[1].at(state)
        return Candidates(state, self.width).at(state)

    def _settled_at(self, state: State) -> tuple[State, Candidates] | None:
        """Return where the last sweep settled, if `state` is that partition."""
        return self._settled if self._settled and self._settled[0].labels is state.labels else None
