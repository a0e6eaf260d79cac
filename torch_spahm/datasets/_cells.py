"""Numbers, dates and names in the spellings that people and spreadsheets use."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from torch_spahm.errors import InputError

_NUMBER = r"[+-]?(?:(?:\d+|[1-9]\d{0,2}(?:[%s '’]\d{3})+)(?:[%s]\d*)?|[%s]\d+)(?:[eE][+-]?\d+)?"
_WITH_MARK = {
    mark: re.compile(_NUMBER % (other, mark, mark), re.ASCII) for mark, other in (".,", ",.")
}
_ANY_NUMBER = re.compile(
    "|".join([r"[+-]?(?:nan|inf|infinity)", *(each.pattern for each in _WITH_MARK.values())]),
    re.ASCII | re.IGNORECASE,
)

_PLAIN = re.compile(r"-?\d+\.(\d\d?|\d{4,})", re.ASCII)

_TIME_OF_DAY = r"(?:[ t,]+(\d{1,2}):(\d\d)(?::(\d\d))?[\d.]* ?([ap]m)?.*)?$"
_DATE_PART = r"\d+|\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)|(?<=\d)[a-z]{3}(?=\d)"
_ANY_ORDER = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y")
DATE_ORDERS = {
    "dmy": ("%d %m %Y", "%d %m %y", "%d %b %y", "%b %d %y"),
    "mdy": ("%m %d %Y", "%m %d %y", "%d %b %y", "%b %d %y"),
    "ymd": ("%y %m %d", "%y %b %d"),
}


def tidy(cell: str) -> str:
    """Fold full-width forms, typographic minus signs and odd spaces into plain ones."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate({0x2212: "-", 0x2013: "-", 0xFEFF: ""})
    return " ".join(cell.split())


def name_key(name: str) -> str:
    """Reduce a column's name to what tells it apart: ``Temp (F)`` and ``temp_f`` are one."""
    return "".join(filter(str.isalnum, tidy(name).casefold()))


def is_number(cell: str) -> bool:
    return bool(_ANY_NUMBER.fullmatch(cell))


def is_whole(cell: str) -> bool:
    return cell.removeprefix("-").isdecimal()


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark of the first cell that can be read in one way only, if there is one."""
    return next((min(found) for found in map(_readings, cells) if len(found) == 1), None)


def parse_numbers(cells: Sequence[str], decimal: Callable[[], str | None]) -> list[float]:
    """Read one column. Its own cells settle its decimal mark if they can, and else `decimal`."""
    readings = [*map(_readings, cells)]
    marks = {min(found) for found in readings if len(found) == 1}
    mark = marks.pop() if len(marks) == 1 else decimal()
    return [_chosen(cell, found, mark) for cell, found in zip(cells, readings, strict=True)]


def as_cell(value: object) -> str:
    """Write a value as text. The number 1.234 gets a last 0, so as not to be read as 1234."""
    text = str(value)
    return text + "0" * (isinstance(value, float) and len({*_readings(text).values()}) > 1)


def parse_number(cell: str, decimal: str | None) -> float:
    """Return the cell's value, or NaN. `decimal` settles cells such as ``1,234``."""
    return _chosen(cell, _readings(cell), decimal)


def _chosen(cell: str, readings: dict[str, float], decimal: str | None) -> float:
    if len(set(readings.values())) < 2:
        return next(iter(readings.values()), math.nan)
    if decimal is None and "," in cell:
        raise InputError(
            f"{cell!r} could have a decimal comma or a thousands comma. "
            "Say which mark is the decimal one with --decimal (decimal= in Python)."
        )
    return readings[decimal or "."]


@lru_cache(1 << 14)  # the sites of one file each read all its spellings
def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that fits it."""
    if _PLAIN.fullmatch(cell):  # most cells, and several times quicker
        return {".": float(cell)}
    return {
        mark: float(re.sub(rf"[^0-9eE+\-{mark}]", "", cell).replace(mark, "."))
        for mark, pattern in _WITH_MARK.items()
        if pattern.fullmatch(cell)
    }


def parse_dates(cells: Sequence[str], order: str | None) -> np.ndarray:
    """Return datetime64[s] or NaT, in the one order of day, month and year that fits all cells."""
    split = pd.Series(cells, dtype=object).str.lower().str.extract("^(.*?)" + _TIME_OF_DAY)
    hours, minutes, seconds = split[[1, 2, 3]].astype(float).fillna(0).to_numpy().T
    hours = np.where(split[4].isna(), hours, hours % 12 + 12 * (split[4] == "pm"))
    clock = (3600 * hours + 60 * minutes + seconds).astype("timedelta64[s]")
    # A two-digit year leads only in shortened ISO dates.
    may_lead = split[0].str.match(r"\d\d-\d\d-\d\d\b").any()
    orders = [order] if order else ["dmy", "mdy", "ymd"][: 2 + may_lead]
    codes, days = pd.factorize(split[0])
    readings = np.stack([_days(pd.Series(days), each) for each in orders])[:, codes]
    fitting = readings[(np.isnat(readings) == np.isnat(readings).all(0)).all(1)]
    rivals = (fitting if len(fitting) else readings).view(np.int64)
    for at in np.flatnonzero((rivals != rivals[0]).any(0))[:1]:
        cause = "could have the day or the month first"
        cause = cause if len(fitting) else "mix day-first and month-first"
        raise InputError(
            f"dates such as {cells[at]!r} {cause}. Say which with --date-order dmy, mdy or ymd "
            "(date_order= in Python)."
        )
    return fitting[0] + clock


def _days(text: pd.Series, order: str) -> np.ndarray:
    serial = text.str.extract(r"^([0-9]{5})(?:[.,]\d*)?$")[0].astype(float).to_numpy()
    days = np.datetime64("1899-12-30") + serial.astype("timedelta64[D]")  # a spreadsheet's count
    text = text.str.replace(r"^(\d{4})(\d\d)(\d\d)(?:[.,]\d*)?$", r"\1 \2 \3", regex=True)
    parts = text.str.findall(_DATE_PART).str.join(" ")
    for form in (*_ANY_ORDER, *DATE_ORDERS[order]):
        if (unread := np.isnat(days)).any():
            found = pd.to_datetime(parts[unread], format=form, errors="coerce")
            days[unread] = found.where(found.dt.year.between(1700, 2200)).to_numpy()
    return days
