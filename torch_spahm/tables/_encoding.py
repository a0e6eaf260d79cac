"""The agreed way from a table's columns to a model's inputs and targets."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from torch_spahm.datasets._names import resolve
from torch_spahm.datasets._table import Table, amounts
from torch_spahm.tables._columns import labels, positions
from torch_spahm.tables._times import days

ENCODING = "table/encoding"

_LOWEST_LOG = -4.0  # standard deviations: where a value goes that has no logarithm

TaskName = Literal["regression", "classification", "clustering"]


@dataclass(frozen=True)
class Column:
    """One column, and the inputs that it becomes.

    Attributes:
        mean: With `scale`, what standardises the numbers, their logarithms, or the days.
        levels: Of a category. Each gets an input of 0 or 1.
        periods: Of a date, in days. Each gets a sine and a cosine.
        marks_blanks: Whether one more input says that the cell was blank.
        is_optional: Whether some site had no such column.
    """

    name: str
    kind: Literal["number", "logarithm", "date", "category"]
    mean: float = 0.0
    scale: float = 1.0
    levels: list[str] = field(default_factory=list)
    periods: list[float] = field(default_factory=list)
    marks_blanks: bool = False
    is_optional: bool = False

    @property
    def width(self) -> int:
        return len(self.levels) or 1 + 2 * len(self.periods) + self.marks_blanks

    @property
    def is_calendar(self) -> bool:
        """Whether its times are dates, as far as their size tells, and not clock times or spans."""
        return self.kind == "date" and abs(self.mean) > 365

    @property
    def is_flag(self) -> bool:
        """Whether its numbers have the mean and variance of 0s and 1s."""
        return self.kind == "number" and math.isclose(self.scale**2, self.mean * (1 - self.mean))

    def read(self, table: Table, own: str | None) -> np.ndarray:
        """Return standardised values or positions among the levels, (N,), with NaN for neither."""
        if own is None:
            return np.full(len(table.cells), np.nan)
        if self.kind == "category":
            found = positions(labels(table, own), self.levels)
            return np.where(found < 0, np.nan, found)
        values = (days if self.kind == "date" else amounts)(table, own)
        if self.kind != "logarithm":
            return (values - self.mean) / self.scale
        logs = np.log(np.where(values > 0, values, np.nan))
        return np.where(values <= 0, _LOWEST_LOG, (logs - self.mean) / self.scale)

    def expand(self, values: np.ndarray) -> np.ndarray:
        """Turn what `read` returned into inputs, (N, width). A blank gets the mean, or no level."""
        if self.levels:
            return (values[:, None] == np.arange(len(self.levels))).astype(np.float64)
        angles = 2 * np.pi * (values * self.scale + self.mean)[:, None] / np.array(self.periods)
        marks = [np.isnan(values)] * self.marks_blanks
        return np.nan_to_num(np.column_stack([values, np.sin(angles), np.cos(angles), *marks]))


@dataclass(frozen=True)
class Encoding:
    """The columns, and what else the survey of the sites settled.

    Attributes:
        rows: In training, at all the sites.
        names_differ: Whether the sites can be told apart by name, as their effects need.
        missing: What stands for a blank, besides a -999. An older model has None, and knows none.
    """

    task: TaskName
    features: list[Column]
    target: Column | None
    rows: int = 0
    site_column: str | None = None
    names_differ: bool = True
    missing: list[str] | None = None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.features]

    def read(self, table: Table) -> np.ndarray:
        """Return each feature's values, (N, F), with NaN where there is none."""
        own = resolve(self.names, table.cells.columns)
        return np.column_stack([each.read(table, own.get(each.name)) for each in self.features])

    def inputs(self, values: np.ndarray) -> np.ndarray:
        """Expand what `read` returned to (N, D). A clustering takes the values, blanks and all."""
        if self.target is None:
            return values
        return np.hstack([c.expand(own) for c, own in zip(self.features, values.T, strict=True)])
