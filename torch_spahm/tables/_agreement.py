"""From the columns' totals to one encoding, and to notes on what it drops or fills."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_spahm.datasets._cells import is_number, name_key, parse_number
from torch_spahm.datasets._names import resolve
from torch_spahm.datasets._numbers import INDEX_NAME
from torch_spahm.errors import InputError
from torch_spahm.tables._columns import label_key
from torch_spahm.tables._encoding import Column, Encoding, TaskName
from torch_spahm.tables._settings import Settings
from torch_spahm.tables._summary import MIN_ROWS, Shown, Summary

MOST_INPUTS, MOST_CLASSES = 200, 30
_MOST_CODES = 10
_ODD_RATIO = 20  # between two sites' sizes of a column
_MOSTLY = 0.9  # the share of its cells that makes a column one of numbers, or of dates
_ID_NAME = re.compile(r"(.*[\W_])?(?i:id|no|row|key)|.*[a-z]I[Dd]")


@dataclass(frozen=True)
class Listing:
    site: str
    columns: dict[str, Shown]
    target: Shown | None
    min_rows: int
    has_twin: bool = False  # another site of the same name

    def among(self, names: Sequence[str]) -> dict[str, Shown]:
        """Return the columns under the agreed names."""
        return {name: self.columns[own] for name, own in resolve(names, self.columns).items()}


class Whole(NamedTuple):
    """All the sites' training rows. `unlabelled` counts those left out for a blank target."""

    rows: int
    unlabelled: int
    columns: dict[str, Summary]
    target: Summary | None


def agree(sites: Sequence[Listing], total: Whole, settings: Settings) -> tuple[Encoding, list[str]]:
    """Return the encoding and the notes. Neither depends on the order of sites or columns."""
    rows, notes = total.rows, list[str]()
    if total.unlabelled:
        notes.append(f"Dropped {total.unlabelled:,} row(s) with no {settings.target!r}.")
    target = _target(sites, total.target, settings, notes) if total.target else None
    features, own = [], {site.site: site.among([*total.columns]) for site in sites}
    for name, whole in total.columns.items():
        held = {site: columns[name] for site, columns in own.items() if name in columns}
        lacking = [site for site in own if site not in held or not held[site].is_filled]
        column = _feature(name, whole, rows)
        is_id = not settings.features and _is_identifier(name, whole)
        if (
            fault := "it numbers the rows"
            if is_id
            else _unusable(column, whole, rows, lacking, target)
        ):
            notes.append(f"Dropped the column {name!r}: {fault}.")
            continue
        features.append(replace(column, is_optional=bool(lacking)))
        notes += _losses(column, whole, rows, lacking, target is not None)
        notes += _odd_units(column, held)
    if not features:
        raise InputError(f"Expected a column to learn from, got none. {' '.join(notes)}".strip())
    if (width := sum(column.width if target else 1 for column in features)) > MOST_INPUTS:
        raise InputError(
            f"Expected at most {MOST_INPUTS} inputs, with one for each category, got {width:,}. "
            "Choose columns with --features (features= in Python)."
        )
    task: TaskName = "classification" if target and target.levels else "regression"
    names_differ = not any(site.has_twin for site in sites)
    about = rows, settings.site_column, names_differ, settings.missing
    return Encoding(task if target else "clustering", features, target, *about), notes


def _target(
    sites: Sequence[Listing], whole: Summary, settings: Settings, notes: list[str]
) -> Column:
    name = str(settings.target)
    unnamed = whole.filled - sum(whole.levels.values())
    is_listed = whole.is_counted and unnamed <= (1 - _MOSTLY) * whole.filled
    is_numeric = whole.numbers.count >= _MOSTLY * whole.filled
    is_few = is_listed and whole.distinct <= (_MOST_CODES if whole.is_whole else 2)
    if settings.task == "regression" or (is_numeric and not is_few and not settings.task):
        if not is_numeric or not whole.numbers.varies:
            got = "one value" if is_numeric else "text"
            raise InputError(f"Regression expected numbers that vary in {name!r}, got {got}.")
        if odd := whole.filled - whole.numbers.count:
            notes.append(f"Dropped {odd:,} training row(s) whose {name!r} is not a number.")
        column = Column(name, "number", whole.numbers.mean, whole.numbers.variance**0.5)
        notes += _odd_units(column, {s.site: s.target for s in sites if s.target})
        return column
    if not is_listed or not 2 <= len(whole.levels) <= MOST_CLASSES:
        raise InputError(
            f"Expected the target {name!r} to hold numbers, or from 2 to {MOST_CLASSES} classes; "
            f"got {len(whole.levels) if is_listed else 'more'} different value(s) in training."
        )
    if is_numeric and not settings.task:
        notes.append(
            f"Took the {len(whole.levels)} values of {name!r} for classes. If they are amounts, "
            "give --task regression (task= in Python)."
        )
    if unnamed:
        notes.append(f"Dropped {unnamed:,} training row(s) whose {name!r} is too rare to be named.")
    classes = sorted(whole.levels, key=_in_order)
    short = []
    for each in sites:
        seen = {*map(label_key, each.target.levels if each.target else ())}
        if any(label_key(level) not in seen for level in classes):
            short.append(each.site)
    if short:
        notes.append(f"{listed(short)}: few or no training rows of some class.")
    return Column(name, "category", levels=classes)


def _feature(name: str, whole: Summary, rows: int) -> Column:
    numbers, logs, days = whole.numbers, whole.logs, whole.days
    marks = rows - max(numbers.count, days.count) >= MIN_ROWS
    if days.count >= _MOSTLY * whole.filled > 0:
        span = math.sqrt(12 * days.variance)  # if the dates are spread evenly
        periods = [p for p in whole.cycles if span > p]
        if 0 < days.mean < 1 and 0.5 < span < 1.5:  # clock times
            periods = [1.0]
        return Column(name, "date", days.mean, days.variance**0.5, [], periods, marks)
    # Text that is mostly numbers is a few codes, such as 1, 2 and 3+, or has words for its blanks.
    is_codes = (
        len(whole.levels) <= _MOST_CODES and sum(whole.levels.values()) >= _MOSTLY * whole.filled
    )
    if numbers.count < (_MOSTLY if is_codes else 0.5) * whole.filled:
        return Column(name, "category", levels=sorted(whole.levels, key=_in_order))
    # Box and Cox's choice: whichever of the values and their logarithms is likelier to be Gaussian.
    is_positive = logs.count == numbers.count and logs.varies
    if is_positive and logs.variance * math.exp(2 * logs.mean) < numbers.variance:
        return Column(name, "logarithm", logs.mean, logs.variance**0.5, marks_blanks=marks)
    return Column(name, "number", numbers.mean, numbers.variance**0.5, marks_blanks=marks)


def _is_identifier(name: str, whole: Summary) -> bool:
    is_named_so = INDEX_NAME.fullmatch(name_key(name)) or _ID_NAME.fullmatch(name)
    return bool(is_named_so) and whole.is_whole and whole.distinct == whole.numbers.count > 0


def _unusable(
    column: Column, whole: Summary, rows: int, lacking: list[str], target: Column | None
) -> str:
    if not whole.filled:
        return "it is empty"
    named = sum(whole.levels.values())
    if column.kind == "category":
        if 2 * named < whole.filled:
            return "its text seldom repeats, like names or remarks"
        if len(whole.levels) == 1 and named == rows:
            return "it has one value"
    elif not (whole.days if column.kind == "date" else whole.numbers).varies:
        return "it has one value" if whole.distinct == 1 or named else "it has too few values"
    if target is None and (column.levels or (named == whole.filled and len(whole.levels) == 2)):
        return "clusters are found among measurements, and it holds categories"
    return f"clusters need it at every site, unlike {listed(lacking)}" * bool(
        lacking and not target
    )


def _losses(
    column: Column, whole: Summary, rows: int, lacking: list[str], is_supervised: bool
) -> list[str]:
    where = f" It is absent at {listed(lacking)}." * bool(lacking)
    if column.levels:
        lost = rows - sum(whole.levels.values())
        note = f"{column.name!r} gets no category in {lost:,} blank or rare training row(s)."
        return [note + where] * bool(lost)
    known = (whole.days if column.kind == "date" else whole.numbers).count
    odd = f", {whole.filled - known:,} of them other text," * (whole.filled > known)
    how = "with the mean" if is_supervised else "from the site's most similar row"
    note = f"Filled {rows - known:,} training cell(s) of {column.name!r}{odd} {how}."
    return [note + where] * (rows > known)


def _odd_units(column: Column, held: dict[str, Shown]) -> list[str]:
    """Compare the sites' root mean squares, as metres beside centimetres would pass unseen."""
    sizes = sorted((own.size, site) for site, own in held.items() if own.size and not column.levels)
    if not sizes or sizes[-1][0] < _ODD_RATIO * sizes[0][0]:
        return []
    (least, low), (most, high) = sizes[0], sizes[-1]
    return [
        f"{column.name!r} is about {most / least:,.0f} times as large at {high!r} as at {low!r}. "
        "Check that the sites use one unit."
    ]


def _in_order(label: str) -> tuple[float, str]:
    """Sort numbers by size, and then words."""
    return (parse_number(label, ".") if is_number(label) else math.inf), label_key(label)


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + f" and {len(names) - 5} more" * (len(names) > 5)
