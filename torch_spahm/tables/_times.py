"""Reading a column as days: dates since 1970 in UTC, clock times since midnight, or durations."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from torch_spahm.datasets._cells import is_number
from torch_spahm.datasets._table import Spelling, Table, bare_amount, respelled
from torch_spahm.errors import InputError
from torch_spahm.tables._columns import labels

_LIKE_A_DATE = re.compile(
    r"\d+\W\d+\W+\d+|\d+年|\d\W?[A-Za-z]{3,9}\W*\d|[A-Za-z]{3,9}\W+\d+\w*\W+\d"
)
_CLOCK = r"^(\d+):(\d\d)(?::(\d\d(?:\.\d+)?))? ?(?:([ap])\.?m\.?)?$"
_DURATION = r"^-?(?:p(?=t?\d)[\d.dthms]+|(?:[\d.]+ ?(?:days?|d|hours?|hr|h|minutes?|min|m|seconds?|sec|s)\b,? ?)+\+?[\d:.]*)$"  # noqa: E501
_OFFSET = r":\d\d(?:\.\d+)? ?(?:[ap]m )?(?:utc|gmt)?([+-])(\d\d?):?(\d\d)?$"
_YEAR = r"(?P<year>(?:19|20)\d\d)"
_MONTH = r"(?P<month>0?[1-9]|1[0-2]|(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*)"
_QUARTER = r"q(?P<quarter>[1-4])"
_PERIODS = [
    re.compile(form, re.I)
    for form in (
        rf"{_YEAR}(?:[-/ m]|(?=\d\d$)){_MONTH}",
        rf"{_MONTH}[-/ ,]+{_YEAR}",
        rf"{_YEAR}\W?{_QUARTER}",
        rf"{_QUARTER}\W?{_YEAR}",
    )
]
_NAMED_AS_DATES = re.compile(
    r"(?<![a-z])(?i:date|datetime|datum|fecha|timestamp|when)(?![a-z])|[a-z]Date"
    r"|(?i:(?<![a-z/])(?<!per.)(?:day|month|period)$)"  # not "pay per month" or "day sales"
)
_SERIALS = 18_264, 73_051  # a spreadsheet's count of days, from 1950 to 2100
_SAMPLE = 200


def looks_like_dates(table: Table, column: str) -> bool:
    """Whether most of a column could be times. Only then may an ambiguous one stop the reading."""
    cells = table.cells[column]
    some = pd.Series(cells[cells.notna() & (cells != "")].head(_SAMPLE).tolist(), dtype=object)
    numbers = pd.to_numeric(some, errors="coerce")
    if len(some) and numbers.notna().all():
        return _are_dates(numbers.astype(float), bool(_NAMED_AS_DATES.search(column)))
    # 1,234.50 has three groups of digits too.
    text = [str(cell).lower() for cell in some if not is_number(bare_amount(str(cell)))]
    forms = _LIKE_A_DATE, _CLOCK, _DURATION
    times = [cell for cell in text if any(re.search(form, _first_day(cell)) for form in forms)]
    return 2 * len(times) > len(some)


def _are_dates(numbers: pd.Series, is_named_so: bool) -> bool:
    """20240131 speaks for itself. A serial number, or a month such as 202401, needs the name."""
    if is_named_so and numbers.between(*_SERIALS).all():
        return True
    if is_named_so and numbers.between(190001, 210012).all():
        numbers = 100 * numbers + 1
    if not (numbers.between(19000101, 21001231) & (numbers % 1 == 0)).all():
        return False
    dates = pd.to_datetime(numbers.astype(int).astype(str), format="%Y%m%d", errors="coerce")
    return bool(dates.notna().all())


def days(table: Table, column: str) -> np.ndarray:
    """Return a column as days, with NaN where a cell is not a time."""
    found = labels(table, column)
    text = pd.Series(found.categories, dtype=object).str.lower()
    spans = _spans(text)
    dated = respelled(text.where(spans.isna(), ""), _first_day)
    distinct = replace(table, cells=pd.DataFrame({column: dated}))
    times = distinct.times(column)
    if table.spelling.date_order and np.isnat(times).any():
        # One site's ambiguous dates need the order, which another's may plainly contradict.
        with suppress(InputError):
            own = replace(distinct, spelling=Spelling()).times(column)
            times = own if 0.9 * (~np.isnat(own)).sum() > (~np.isnat(times)).sum() else times
    zone = text.str.extract(_OFFSET)
    hours, minutes = zone[[1, 2]].astype(float).fillna(0).to_numpy().T
    ahead = np.where(zone[0] == "-", -1, 1) * (hours + minutes / 60) / 24
    fraction = text.str.extract(r"^\d{5}(\.\d+)$")[0].astype(float).fillna(0).to_numpy()
    since = (times - np.datetime64("1970")) / np.timedelta64(1, "D") + fraction - ahead
    return np.where(spans.isna(), since, spans)[found.codes]


def _spans(text: pd.Series) -> pd.Series:
    """Read clock times and durations."""
    clock = text.str.extract(_CLOCK)
    hours, minutes, seconds = (clock[at].astype(float) for at in range(3))
    hours = hours.where(clock[3].isna(), hours % 12 + 12 * (clock[3] == "p"))
    worded = text[text.str.match(_DURATION).astype(bool)]
    worded = worded.map(lambda cell: cell.upper() if "p" in cell else re.sub(r"d\b", "days", cell))
    durations = pd.to_timedelta(worded.astype(object), errors="coerce") / pd.Timedelta(days=1)
    return ((hours + minutes / 60 + seconds.fillna(0) / 3600) / 24).fillna(durations)


def _first_day(cell: str) -> str:
    """Respell a month or a quarter as its first day."""
    for found in filter(None, (form.fullmatch(cell) for form in _PERIODS)):
        parts = found.groupdict()
        return f"{parts['year']} {parts.get('month') or 3 * int(parts['quarter']) - 2} 01"
    return cell
