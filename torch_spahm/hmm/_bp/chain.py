"""One Markov chain: the order of the moves, the annealing, and the best state so far."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from torch_spahm.errors import InputError
from torch_spahm.hmm._bp.births import birth_or_death
from torch_spahm.hmm._bp.gibbs import draw_hyperparameters, flip_shared
from torch_spahm.hmm._bp.splits import split_or_merge
from torch_spahm.hmm._bp.state import State

MOVES = ("births", "splits", "prior-births")
TRACE = ("iteration", "seconds", "log_joint", "behaviours", "monitor")
MONITOR_EVERY = 10

# A Hastings factor can be thousands of nats, so an exponent that rose linearly would stop all
# merges within a few sweeps. It rises geometrically from this.
_LEAST_EXPONENT = 1e-6
# Births a sweep. Many sequences would breed copies of a behaviour faster than merges end them.
_BIRTHS = 8
_SPLITS = 4  # proposals a sweep; together they cost about as much as the sweep's other moves


@dataclass
class Chain:
    """The settings are those of `fit_bphmm`. `trace` has a row of `TRACE` for each sweep."""

    state: State
    random: np.random.Generator
    iterations: int
    moves: Collection[str]
    annealing: float
    monitor: Callable[[np.ndarray], float] | None
    seconds: float = 0.0
    trace: list[tuple[float, ...]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.best, self._stickiness = self.state, self.state.model.stickiness
        self._record()

    @property
    def is_done(self) -> bool:
        return len(self.trace) > self.iterations

    def advance(self, seconds: float) -> Self:
        """Sweep for about so long. The draws do not depend on how the run is cut up."""
        end = self.seconds + seconds
        while not self.is_done and self.seconds < end:
            started = time.process_time()
            self.state = self._sweep(self.state)
            self.seconds += time.process_time() - started
            self.best = max(self.best, self.state, key=lambda state: state.log_joint)
            self._record()
        return self

    def _sweep(self, state: State) -> State:
        random, annealed = self.random, self.annealing * self.iterations
        exponent = (
            _LEAST_EXPONENT ** max(1 - (len(self.trace) - 1) / annealed, 0) if annealed else 1
        )
        count = len(state.tracks)
        turns = min(count, _BIRTHS) if "splits" in self.moves else count
        for move in ("births", "prior-births"):
            for turn in range(turns * (move in self.moves)):
                i = (turns * (len(self.trace) - 1) + turn) % count
                state = birth_or_death(state, i, random, exponent, move == "prior-births")
        for _ in range(_SPLITS * ("splits" in self.moves)):
            state = split_or_merge(state, random, exponent)
        return draw_hyperparameters(flip_shared(state, random), random, self._stickiness)

    def _record(self) -> None:
        state, done, watched = self.state, len(self.trace), np.nan
        if self.monitor and done % MONITOR_EVERY == 0:
            watched = _as_score(self.monitor(np.concatenate(labels_of(state))))
        used = sum(own.scatter[0, 0] > 0 for own in state.library.values())
        self.trace.append((done, self.seconds, state.log_joint, used, watched))


def _as_score(value: Any) -> float:
    """A monitor that only prints or plots returns None, which leaves a gap in the trace."""
    try:
        return np.nan if value is None else float(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"monitor: expected it to return one number, got {value!r}.") from error


def labels_of(state: State) -> list[np.ndarray]:
    """Return each frame's behaviour. A frame that is only conditioned on has the next one's."""
    data = state.model.data
    lags = (data.rows.shape[1] - 1) // data.width - 1
    return [np.pad(track.labels, (lags, 0), "edge") for track in state.tracks.values()]
