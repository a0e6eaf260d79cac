"""What to fit and how to hold rows out. The server sends this to every site."""

from dataclasses import dataclass, field
from numbers import Real

from torch_spahm._checks import require_count
from torch_spahm.errors import InputError

SETTINGS = "table/settings"
TASKS = ("regression", "classification", "clustering")


@dataclass(frozen=True)
class Settings:
    """The arguments of `TableAggregator`."""

    target: str | None
    features: list[str] | None
    ignore: list[str]
    task: str | None
    holdout: float
    time_column: str | None
    group_column: str | None
    max_inducing: int
    seed: int
    site_column: str | None = None
    missing: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_count(self.max_inducing, "max_inducing")
        require_count(self.seed, "seed", least=0)
        if self.task not in (None, *TASKS):
            raise InputError(f"task: expected one of {', '.join(TASKS)}, got {self.task!r}.")
        if self.task and (self.task == "clustering") != (self.target is None):
            raise InputError(f"Expected {'no' if self.target else 'a'} target for {self.task}.")
        if not (isinstance(self.holdout, float | Real) and 0 <= self.holdout < 1):
            raise InputError(f"holdout: expected a share from 0 to under 1, got {self.holdout!r}.")
        if self.time_column and self.group_column:
            raise InputError(
                "Expected a time column or a group column to hold rows out by, got both."
            )
        if self.target in (self.features or ()):
            raise InputError(f"The target {self.target!r} cannot also be a feature.")

    @property
    def named(self) -> tuple[list[str], list[str]]:
        """The columns that a header should have, and those whose cells are labels, as typed."""
        labels = [name for name in (self.target, self.group_column) if name] + self.categorical
        return [*(self.features or ()), *filter(None, [self.time_column])], labels
