"""One sweep of all the moves, between two fits of the hyperparameters."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch_spahm.search import moves
from torch_spahm.search.candidates import USUAL_WIDTH, Candidates, Options, next_width
from torch_spahm.search.state import State
from torch_spahm.search.transfer import Proposals, transfer

_NEGLIGIBLE_RISE = 2e-3  # nats an atom, times the root of its width, which is how gains spread
_FEW_MOVES = 0.02  # of the atoms
_FEW_BLOCKS = 0.002  # of the blocks
_SMALL_RISE = 2  # negligible ones. A sweep is quiet if it gains less, or makes few moves
_DRIFT = 20  # negligible rises, which a fit may make without stirring a quiet sweep
_ROUNDS = 2
_LARGEST_DISSOLVED = 12  # a larger block is worth giving up only for a twin, which a merge finds


def _negligible(state: State) -> float:
    return _NEGLIGIBLE_RISE * len(state.labels) * math.sqrt(state.blocks.shape[1])


def drift(state: State) -> float:
    """Return the rise in the log joint that a fit may make and yet leave the matches alone."""
    return _DRIFT * _negligible(state)


class _Rest(NamedTuple):
    """Where a sweep settled, and the rise in the log joint that would call for another."""

    state: State
    candidates: Candidates
    stirring_rise: float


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
    _rest: _Rest | None = None

    def __call__(self, start: State) -> State:
        """Return a likelier state, or `start` if the last sweep settled and little has changed."""
        if self._rest_at(start):
            return start
        negligible = _negligible(start)
        candidates = Candidates(start, self.width, self.exhaustive)
        state, num_moved, shrinking = start, 0, False
        for turn in range(_ROUNDS):
            before = state
            if not self.keep_count and (turn == 0 or shrinking):
                options = candidates.at(state)
                rivals = [moves.merge(state, options)]
                if turn == 0:
                    rivals.append(moves.dissolve(state, options, _LARGEST_DISSOLVED))
                    rivals.append(moves.split(state, options))
                state, count = transfer(state, Proposals.by_block(state, *rivals), False, False)
                num_moved += count
            seen, options = state, candidates.at(state)
            proposals = moves.rematch(state, options, self.keep_count)
            state, count = transfer(state, proposals, True, self.keep_count)
            num_moved += count
            # Blocks join two at a time, so while their number falls there may be more to join.
            shrinking = len(state.counts) < (1 - _FEW_BLOCKS) * len(before.counts)
            is_done = not shrinking and state.log_joint < before.log_joint + negligible
            is_quiet = not shrinking and (
                num_moved < _FEW_MOVES * len(start.labels)
                or state.log_joint < start.log_joint + _SMALL_RISE * negligible
            )
            if is_done or is_quiet:
                break
        if not self.keep_count:
            self.width = next_width(options.gains, seen.block_sizes == 1, self.width)
        rise = drift(start) if is_quiet else negligible
        self._rest = _Rest(state, candidates, rise) if is_done or is_quiet else None
        return state

    def options(self, state: State) -> Options:
        """Return the options in `state`, or those at the last sweep if little has changed since."""
        if rest := self._rest_at(state):
            return rest.candidates.at(rest.state)
        return Candidates(state, self.width).at(state)

    def _rest_at(self, state: State) -> _Rest | None:
        """Return where the last sweep settled, if `state` is that partition and hardly likelier."""
        rest = self._rest
        if rest is None or rest.state.labels is not state.labels:
            return None
        return rest if state.log_joint < rest.state.log_joint + rest.stirring_rise else None
