"""A column's counts and moments, at one site or over all of them, and what a site shows of it."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torch_spahm._column_moments import LARGEST, Moments
from torch_spahm._rounds.policy import count_people
from torch_spahm.datasets._table import Table, amounts
from torch_spahm.errors import InputError
from torch_spahm.tables._columns import label_key, labels
from torch_spahm.tables._times import days, looks_like_dates

MIN_ROWS = 3
"""The fewest rows that a site trains a model of its own on."""

MOST_LEVELS = 50
CYCLES = (365.2425, 7.0, 1.0)
_MOST_REPEATS = 10  # of one person's rows, if the site does not say whose they are


def least_for_logs(least: int) -> int:
    """Return the floor for a column's logarithms, whose moments double the equations in it."""
    return 4 * least - 3


@dataclass(frozen=True)
class Summary:
    """One column of some training rows.

    Attributes:
        filled: The cells that are not blank, of which at most `distinct` differ.
        numbers: Of the cells that are numbers. `logs` is of the positive ones' logarithms.
        days: Of the cells that are dates.
        is_whole: Whether no number has a fraction, and no date a time of day.
        levels: The labels with their counts, the commonest first, if they may be categories.
        is_counted: Whether `distinct` is exact, though rare labels may be missing from `levels`.
        cycles: Those that the times are close enough to show. Months show no week.
    """

    filled: int
    distinct: int
    numbers: Moments
    logs: Moments
    days: Moments
    is_whole: bool
    levels: dict[str, int]
    is_counted: bool = True
    cycles: tuple[float, ...] = ()


@dataclass(frozen=True)
class Shown:
    """What a site shows of one column, unmasked.

    Attributes:
        levels: The labels that enough of its people have.
        numbers: How many people have a number, and `days` a date, up to what the floors need.
        is_positive: False if it has numbers enough to say that some are not.
        size: The root mean square of its numbers, to two digits, or 0 if they are few or all alike.
    """

    is_filled: bool
    has_text: bool
    levels: list[str]
    numbers: int
    days: int
    is_positive: bool
    size: float


@dataclass(frozen=True)
class Own:
    """A column at its site, with how many people have each label, a number, and a date."""

    summary: Summary
    people: dict[str, int]
    numbers: int
    days: int

    def shown(self, least: int) -> Shown:
        own, is_enough = self.summary, self.numbers >= least
        levels = [label for label in own.levels if self.people[label] >= least][:MOST_LEVELS]
        size = math.hypot(own.numbers.mean, own.numbers.variance**0.5)
        return Shown(
            is_filled=own.filled > 0,
            has_text=self._has_text,
            levels=sorted(levels),
            numbers=min(self.numbers, least_for_logs(least)),
            days=min(self.days, least),
            is_positive=not is_enough or own.logs.count == own.numbers.count,
            size=float(f"{size:.2g}") if is_enough and own.numbers.varies else 0.0,
        )

    def has_rare_text(self, least: int) -> bool:
        return self._has_text and min(self.people.values(), default=least) < least

    def by_key(self) -> dict[str, tuple[int, int]]:
        """Count the people and the rows of each label, whatever its spelling."""
        counts: dict[str, tuple[int, int]] = {}
        for label, rows in self.summary.levels.items():
            people, more = counts.get(key := label_key(label), (0, 0))
            counts[key] = max(people, self.people[label]), rows + more
        return counts

    @property
    def _has_text(self) -> bool:
        return self.summary.filled > self.summary.numbers.count + self.summary.days.count


BLANK = Own(Summary(0, 0, Moments(), Moments(), Moments(), True, {}), {}, 0, 0)


def summarize(table: Table, column: str, people: np.ndarray, kind: str | None = None) -> Own:
    """`people`, (N,), says whose each row is. A `kind` is "target" or "category"."""
    cells = table.cells[column]
    counts = cells[cells != ""].value_counts(sort=False)
    counts = counts[counts > 0]
    is_dates = not kind and looks_like_dates(table, column)
    numbers = np.zeros(0) if is_dates or kind == "category" else amounts(table, column)
    dates = days(table, column) if is_dates else np.zeros(0)
    if (np.abs(numbers) > LARGEST).any():
        raise InputError(f"{table.name}: expected no number beyond ±{LARGEST} in {column!r}.")
    values, levels, holders = np.append(numbers, dates), {}, {}
    if len(counts) <= MOST_LEVELS or 2 * np.isfinite(values).sum() < counts.sum():
        found = labels(table, column)
        rows = pd.Series(found).value_counts().drop("", errors="ignore")
        levels = {str(label): int(count) for label, count in rows[rows > 0].items()}
        each = count_people(people, found.codes, len(found.categories)).tolist()
        holders = {
            k: n for k, n in zip(map(str, found.categories), each, strict=True) if k in levels
        }
        if kind != "target" and not np.isfinite(values).any() and people.size == len({*people}):
            # It may be a name that one person's visits repeat, unless another site has it too.
            holders = {k: n if n > _MOST_REPEATS else min(n, 2) for k, n in holders.items()}
    moments = Moments.of(numbers), Moments.of(np.log(numbers[numbers > 0])), Moments.of(dates)
    step = np.diff(np.unique(dates[np.isfinite(dates)])).min(initial=np.inf)
    is_whole, cycles = not (values % 1 > 0).any(), tuple(p for p in CYCLES if p > 1.5 * step)
    whole = Summary(int(counts.sum()), len(counts), *moments, is_whole, levels, cycles=cycles)
    valued = len(np.unique(people[np.isfinite(values)]))
    return Own(whole, holders, *((0, valued) if is_dates else (valued, 0)))
