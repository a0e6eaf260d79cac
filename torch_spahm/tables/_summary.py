"""A column's counts and moments, at one site or over all of them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from torch_spahm._column_moments import LARGEST, Moments
from torch_spahm.datasets._frames import amounts
from torch_spahm.datasets._table import Table
from torch_spahm.errors import InputError
from torch_spahm.tables._columns import days, labels, looks_like_dates

MIN_ROWS = 3
"""The fewest rows behind a category that a site names, and behind a model that it sends."""

MOST_LEVELS = 50


@dataclass(frozen=True)
class Summary:
    """One column of some training rows.

    Attributes:
        filled: The cells that are not blank, of which at most `distinct` differ.
        numbers: Of the cells that are numbers. `logs` is of the positive ones' logarithms.
        days: Of the cells that are dates.
        is_whole: Whether no number has a fraction, and no date a time of day.
        levels: The labels with their counts, the commonest first, if they may be categories.
    """

    filled: int
    distinct: int
    numbers: Moments
    logs: Moments
    days: Moments
    is_whole: bool
    levels: dict[str, int]


def summarize(table: Table, column: str) -> Summary:
    cells = table.cells[column]
    counts = cells[cells != ""].value_counts(sort=False)
    counts = counts[counts > 0]
    is_dates = looks_like_dates(table, column)
    numbers = np.zeros(0) if is_dates else amounts(table, column)
    dates = days(table, column) if is_dates else np.zeros(0)
    if (np.abs(numbers) > LARGEST).any():
        raise InputError(f"{table.name}: expected no number beyond ±{LARGEST} in {column!r}.")
    values, levels = np.append(numbers, dates), {}
    if len(counts) <= MOST_LEVELS or 2 * np.isfinite(values).sum() < counts.sum():
        found = pd.Series(labels(table, column)).value_counts().drop("", errors="ignore")
        levels = {str(label): int(count) for label, count in found[found > 0].items()}
    moments = Moments.of(numbers), Moments.of(np.log(numbers[numbers > 0])), Moments.of(dates)
    return Summary(int(counts.sum()), len(counts), *moments, not (values % 1 > 0).any(), levels)
