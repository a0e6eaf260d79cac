"""An aggregator that is a list of stages."""

from collections.abc import Hashable, Sequence
from typing import Unpack

import torch
from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm._rounds.aggregator import (
    Aggregate,
    Aggregator,
    MatcherOptions,
    is_match,
    public,
)
from torch_spahm._rounds.stages import Match, Repeat, Stage, Step, Sum, as_loops, by_name
from torch_spahm._rounds.totals import add_up
from torch_spahm.errors import InputError

DONE, SKIPPED = "_done/", "_skipped/"
"""With a stage's name: how often it was played, and a mark that it ended early in this run."""


class Program(Aggregator):
    """Plays `Match`, `Sum` and `Repeat` stages in order. Its clients are `Site`s.

    Args:
        stages: The program.
        **options: `Aggregator`'s, for the matcher.
    """

    def __init__(self, stages: Sequence[Step], **options: Unpack[MatcherOptions]) -> None:
        super().__init__(**options)
        for stage in by_name(stages).values():
            if isinstance(stage, Sum) and is_match(stage.name):
                raise InputError(f"Expected a Sum to have no match's name, got {stage.name!r}.")
            if isinstance(stage, Match) and not (stage.combine or is_match(stage.name)):
                raise InputError(
                    f"The stage {stage.name!r} needs combine, or the name 'match/{stage.name}'."
                )
        self._program = stages

    @property
    def num_rounds(self) -> int:
        """How many rounds to allow."""
        return sum(len(loop.stages) * _passes(loop) for loop in as_loops(self._steps({})))

    def next_stage(self, state: Arrays) -> str | None:
        loops = as_loops(self._steps(state))
        begun = [at for at, loop in enumerate(loops) if any(_counts(loop, state))]
        for loop in loops[max(begun, default=0) :]:
            if any(SKIPPED + stage.name in state for stage in loop.stages):
                continue
            counts = _counts(loop, state)
            if counts[0] > counts[-1] or not _is_over(loop, state):
                return loop.stages[counts.index(counts[-1])].name
        return None

    def may_sample(self, stage: str) -> bool:
        endless = [loop for loop in as_loops(self._steps({})) if loop.at_most is None]
        return is_match(stage) and stage in by_name(endless)

    def request(self, stage: str, state: Arrays) -> Arrays:
        return self._stage(stage, state).request(state)

    def check(self, stage: str, state: Arrays, reply: Arrays) -> None:
        found = self._stage(stage, state)
        if found.check is not None:
            found.check(self.request(stage, state) if isinstance(found, Sum) else state, reply)

    def layout(self, stage: str, reply: Arrays) -> Hashable:
        if isinstance(found := by_name(self._steps({})).get(stage), Match):
            return found.layout(reply) if found.layout else ()
        return super().layout(stage, reply)

    def aggregate(self, stage: str, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        found = self._stage(stage, state)
        if isinstance(found, Sum):
            self.check(stage, state, total := add_up(replies))
            step = Aggregate({**state, **found.finish(state, total)})
        elif found.combine is not None:
            step = found.combine(state, replies)
        else:
            step = super().aggregate(stage, state, replies)
            step = Aggregate({**state, **step.state}, step.assignments)
        done = {DONE + stage: torch.tensor(int(state.get(DONE + stage, 0)) + 1)}
        return Aggregate({**self._lasting(state), **step.state, **done}, step.assignments)

    def reorder(self, state: Arrays, order: Tensor) -> Arrays | None:
        reordered = super().reorder(public(state), order)
        return reordered and {**state, **reordered}

    def _steps(self, state: Arrays) -> Sequence[Step]:
        """The program. A subclass may let what the first stages found choose the rest."""
        return self._program

    def _lasting(self, state: Arrays) -> Arrays:
        """The entries that outlive a match, which replaces the state."""
        return {k: v for k, v in state.items() if k.startswith((DONE, SKIPPED))}

    def _stage(self, name: str, state: Arrays) -> Stage:
        return by_name(self._steps(state))[name]

    def _skip(self, stage: Sum, state: Arrays) -> Arrays:
        """End a stage early, unless it has nothing to leave to those after it."""
        known = by_name(self._steps(state)).values()
        alike = [s.name for s in known if isinstance(s, Sum) and s.subject == stage.subject]
        if not any(DONE + name in state for name in alike):
            return state
        return {**state, SKIPPED + stage.name: torch.tensor(True)}

    def _unfinished(self, state: Arrays) -> list[str]:
        """Name the stages that were cut short or never reached."""
        names, upcoming, is_reached = list[str](), self.next_stage(state), True
        for loop in as_loops(self._steps(state)):
            # `until` is asked only about a state that it could have been asked about in the run.
            if not (is_reached and _is_over(loop, state)):
                counts = zip(loop.stages, _counts(loop, state), strict=True)
                names += [stage.name for stage, count in counts if count < _passes(loop)]
            is_reached &= all(stage.name != upcoming for stage in loop.stages)
        return names


def due_sum(aggregator: Aggregator, state: Arrays) -> Sum | None:
    """Return the next stage, if it is a `Sum`."""
    if isinstance(aggregator, Program) and (name := aggregator.next_stage(state)):
        return stage if isinstance(stage := aggregator._stage(name, state), Sum) else None
    return None


def has_sums(aggregator: Aggregator, state: Arrays) -> bool:
    stages = by_name(aggregator._steps(state)) if isinstance(aggregator, Program) else {}
    return any(isinstance(stage, Sum) for stage in stages.values())


def _passes(loop: Repeat) -> int:
    return 1 if loop.at_most is None else loop.at_most


def _counts(loop: Repeat, state: Arrays) -> list[int]:
    return [int(state.get(DONE + stage.name, 0)) for stage in loop.stages]


def _is_over(loop: Repeat, state: Arrays) -> bool:
    if loop.at_most is not None and _counts(loop, state)[-1] >= loop.at_most:
        return True
    return loop.until is not None and bool(loop.until(state))
