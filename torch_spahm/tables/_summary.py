"""What a site tells the server about its columns: counts and moments, and no row."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from torch_spahm._moments import pool_moments
from torch_spahm.datasets._frames import amounts
from torch_spahm.datasets._table import Table
from torch_spahm.errors import InputError
from torch_spahm.tables._columns import days, labels, looks_like_dates

MIN_ROWS = 3
"""The fewest rows behind a category that a site names, and behind a model that it sends."""

MOST_LEVELS = 50
_LARGEST = 1e100


@dataclass(frozen=True)
class Moments:
    count: NonNegativeInt = 0
    mean: FiniteFloat = 0.0
    variance: Annotated[FiniteFloat, Field(ge=0)] = 0.0

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        known = values[np.isfinite(values)]
        return cls(len(known), float(known.mean()), float(known.var())) if len(known) else cls()

    @classmethod
    def pooled(cls, parts: Iterable["Moments"]) -> "Moments":
        if not (rows := [(p.count, p.mean, p.variance) for p in parts if p.count]):
            return cls()
        counts, means, variances = torch.tensor(rows, dtype=torch.float64).T
        as_one = torch.zeros(len(rows), dtype=torch.int64)
        count, mean, variance = pool_moments(counts, means[:, None], [variances[:, None]], as_one)
        return cls(int(count), float(mean), float(variance))

    @property
    def varies(self) -> bool:
        return self.variance**0.5 > 1e-13 * abs(self.mean)


@dataclass(frozen=True)
class ColumnSummary:
    """One column of a site's training rows.

    Attributes:
        filled: The cells that are not blank, of which `distinct` differ.
        numbers: Of the cells that are numbers. `logs` is of the positive ones' logarithms.
        days: Of the cells that are dates.
        is_whole: Whether no number has a fraction, and no date a time of day.
        levels: The commonest labels, with their counts.
    """

    filled: NonNegativeInt
    distinct: NonNegativeInt
    numbers: Moments
    logs: Moments
    days: Moments
    is_whole: bool
    levels: dict[str, PositiveInt]


@dataclass(frozen=True)
class Summary:
    """A site's training rows. `unlabelled` counts the rows that it left out for a blank target."""

    site: str
    rows: PositiveInt
    unlabelled: NonNegativeInt
    columns: dict[str, ColumnSummary]
    target: ColumnSummary | None


def summarize(table: Table, column: str, is_target: bool = False) -> ColumnSummary:
    cells = table.cells[column]
    counts = cells[cells != ""].value_counts(sort=False)
    counts = counts[counts > 0]
    is_dates = looks_like_dates(table, column)
    numbers = np.zeros(0) if is_dates else amounts(table, column)
    dates = days(table, column) if is_dates else np.zeros(0)
    if (np.abs(numbers) > _LARGEST).any():
        raise InputError(f"{table.name}: expected no number beyond ±{_LARGEST} in {column!r}.")
    is_whole = not (np.append(numbers, dates) % 1 > 0).any()
    levels: dict[str, int] = {}
    if (
        len(counts) <= MOST_LEVELS
        or 2 * np.isfinite(np.append(numbers, dates)).sum() < counts.sum()
    ):
        common = pd.Series(labels(table, column)).value_counts().drop("", errors="ignore")
        # Even a rare class needs its name. Any other rare value could point to one row.
        is_class = is_target and is_whole and len(counts) <= MOST_LEVELS
        common = common[common >= (1 if is_class else MIN_ROWS)].head(MOST_LEVELS)
        levels = {str(label): int(count) for label, count in common.items()}
    return ColumnSummary(
        filled=int(counts.sum()),
        distinct=len(counts),
        numbers=Moments.of(numbers),
        logs=Moments.of(np.log(numbers[numbers > 0])),
        days=Moments.of(dates),
        is_whole=is_whole,
        levels=levels,
    )
