"""The two things that sites do for a server, and the loop over them.

Sites show the server something of their own, or add something up of which it needs only the total.
A stage holds both halves: the site's, which gets the site's data, and the server's.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Self

from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm._checks import require_count
from torch_spahm._rounds.aggregator import MATCH, Aggregate, public
from torch_spahm.errors import InputError


@dataclass(frozen=True)
class Match:
    """A stage in which the server sees each site's upload.

    Attributes:
        name: ``"match"``, or ``"match/NAME"``, if the uploads are sets of atoms. Under any other
            name they may be any arrays, such as a vocabulary.
        upload: At a site, ``upload(data, shared)`` returns its atoms, (L_j, D), or arrays by name.
        combine: ``combine(state, uploads)`` returns an `Aggregate`, with the whole new state. By
            default the atoms are fused, with the program's options.
        request: ``request(state)`` is what the sites are sent. By default, the result so far.
        check: ``check(state, upload)`` raises `InputError` to leave a site out.
        layout: ``layout(upload)`` is what all the uploads must have in common.
    """

    name: str = MATCH
    _: KW_ONLY
    upload: Callable[[Any, Any], Any]
    combine: Callable[[Arrays, Sequence[Arrays]], Aggregate] | None = None
    request: Callable[[Arrays], Arrays] = public
    check: Callable[[Arrays, Arrays], object] | None = None
    layout: Callable[[Arrays], Hashable] | None = None


@dataclass(frozen=True)
class Sum:
    """A stage in which the server sees one total over all the sites, whose replies are masked.

    Attributes:
        name: Any but a match's.
        statistics: At a site, ``statistics(data, shared)`` returns arrays by name, of the same
            shapes at every site. Masks hold magnitudes from about 1e-20 to 1e14.
        finish: ``finish(state, total)`` returns the entries of the state that change. The total is
            in float64.
        request: As for `Match`.
        check: ``check(shared, statistics)`` raises `InputError` if no rows could give these. A site
            holds its own to it, and the server the total.
        like: The name of an earlier `Sum` that adds up much the same thing. All the totals of a
            stage, and of those like it, are over the same sites, or subtracting would show a site.
        features: ``features(shared)`` is how many sums of the targets the total has, such as one
            for each inducing point. A site's `Policy` limits them.
        salted: Whether the sites need ``shared.salt``, which takes one more message.
        sensitivity: The most that one row can move the statistics, in Euclidean length. With it,
            the sites add Gaussian noise for the request's ``"privacy"``, which is ε and δ.
    """

    name: str
    _: KW_ONLY
    statistics: Callable[[Any, Any], Any]
    finish: Callable[[Arrays, Arrays], Arrays]
    request: Callable[[Arrays], Arrays] = public
    check: Callable[[Arrays, Arrays], object] | None = None
    like: str | None = None
    features: Callable[[Arrays], int] | None = None
    salted: bool = False
    sensitivity: float | None = None

    @property
    def subject(self) -> str:
        """The name that it shares with the stages like it."""
        return self.like or self.name


Stage = Match | Sum


@dataclass(frozen=True)
class Repeat:
    """Stages that are played over again.

    Attributes:
        stages: Those of one pass.
        at_most: The number of passes. With None they go on for as long as the run does, and their
            matches may be of a sample of the sites.
        until: ``until(state)`` is asked before each pass, and ends the loop if it is true.
    """

    stages: Sequence[Stage]
    at_most: int | None = None
    until: Callable[[Arrays], bool] | None = None

    def __post_init__(self) -> None:
        if self.at_most is not None:
            require_count(self.at_most, "at_most", least=0)
        listed = self.stages if isinstance(self.stages, Sequence) else ()
        if not listed or not all(isinstance(stage, Stage) for stage in listed):
            raise InputError(f"stages: expected a list of Match and Sum, got {self.stages!r}.")


Step = Stage | Repeat


def as_loops(steps: Sequence[Step]) -> list[Repeat]:
    if not isinstance(steps, Sequence):
        raise InputError(f"stages: expected a list, got {type(steps).__name__}.")
    return [step if isinstance(step, Repeat) else Repeat([step], 1) for step in steps]


def by_name(steps: Sequence[Step]) -> dict[str, Stage]:
    listed = [stage for loop in as_loops(steps) for stage in loop.stages]
    if len(named := {stage.name: stage for stage in listed}) < len(listed):
        names = [stage.name for stage in listed]
        raise InputError(f"stages: expected each name once, got {names}. Use Repeat for a loop.")
    return named


@dataclass(frozen=True)
class Record:
    """A stage's own part of the state, as named tensors. No site is sent it."""

    _PREFIX: ClassVar[str] = "_"

    @classmethod
    def read(cls, state: Arrays, device: Any = None) -> Self:
        return cls(*(state[cls._PREFIX + field.name].to(device) for field in fields(cls)))

    def write(self) -> dict[str, Tensor]:
        return {self._PREFIX + field.name: getattr(self, field.name) for field in fields(self)}
