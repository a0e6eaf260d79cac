"""The climb that the matcher and the local learners share: refit, then move, until nothing helps.

Each brings its own states and moves. The matcher's keep a client's atoms apart, and so move them
together by assignment. A Dirichlet process has no such constraint, and moves its rows freely.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

_log = logging.getLogger(__name__)


class Scored(Protocol):
    @property
    def log_joint(self) -> float: ...


S = TypeVar("S", bound=Scored)


def climb(
    state: S,
    refit: Callable[[S], S],
    moves: Sequence[Callable[[S], S]],
    max_steps: int,
) -> tuple[S, int, bool]:
    """Return where the climb ended, the steps taken, and whether no move helps there.

    Args:
        state: Where to start.
        refit: Begins each step. It must not lower the log joint.
        moves: The cheapest first, as a step makes only the first that helps. Each returns a
            likelier state, or else the very one that it was given.
        max_steps: The most steps.
    """
    for step in range(max_steps):
        start = refit(state)
        for move in moves:
            if (state := move(start)) is not start:
                _log.debug("Step %d: log joint %.2f", step + 1, state.log_joint)
                break
        else:
            return state, step + 1, True
    return state, max_steps, False
