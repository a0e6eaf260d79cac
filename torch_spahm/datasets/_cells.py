"""Numbers, dates and names in the spellings that people and spreadsheets use."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, timedelta

from torch_spahm.errors import InputError

DATE_ORDERS = ("dmy", "mdy", "ymd")

_EXPONENT = r"(?:[eE][+-]?[0-9]+)?"
_GROUPED = r"[1-9][0-9]{0,2}(?:[%s][0-9]{3})+"
_WITH_MARK = {
    mark: re.compile(
        rf"[+-]?(?:(?:[0-9]+|{_GROUPED % groups})(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}"
    )
    for mark, groups in {".": ", '’", ",": ". '’"}.items()
}
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.IGNORECASE)

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIME_OF_DAY = re.compile(r"[ t,]+[0-9]{1,2}:[0-9]{2}.*")
_THREE_NUMBERS = re.compile(r"([0-9]{1,4})[-/. 年]+([0-9]{1,2})[-/. 月]+([0-9]{1,4})[.日]?")
_SPREADSHEET_EPOCH = date(1899, 12, 30)


def tidy(cell: str) -> str:
    """Fold full-width forms, typographic minus signs and odd spaces into plain ones."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate({0x2212: "-", 0x2013: "-", 0xFEFF: ""})
    return " ".join(cell.split())


def name_key(name: str) -> str:
    """Reduce a column's name to what tells it apart: ``Temp (F)`` and ``temp_f`` are one."""
    return "".join(filter(str.isalnum, tidy(name).casefold()))


def is_number(cell: str) -> bool:
    return bool(_readings(cell) or _NOT_FINITE.fullmatch(cell))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark of the first cell that can be read in one way only, if there is one."""
    for cell in cells:
        if len(readings := _readings(cell)) == 1:
            return next(iter(readings))
    return None


def parse_number(cell: str, decimal: str | None) -> float:
    """Return the cell's value, or NaN. `decimal` settles cells such as ``1,234``."""
    readings = _readings(cell)
    if len(set(readings.values())) < 2:
        return next(iter(readings.values()), math.nan)
    if decimal is None and "," in cell:
        raise InputError(
            f"{cell!r} could have a decimal comma or a thousands comma. "
            "Say which mark is the decimal one with --decimal (decimal= in Python)."
        )
    return readings[decimal or "."]


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that fits it."""
    return {
        mark: float(re.sub(rf"[^0-9eE+\-{mark}]", "", cell).replace(mark, "."))
        for mark, pattern in _WITH_MARK.items()
        if pattern.fullmatch(cell)
    }


def parse_dates(cells: Sequence[str], order: str | None) -> list[date | None]:
    """Read a column's dates in the one order of day, month and year that fits them all."""
    orders = [order] if order else list(DATE_ORDERS)
    if order is None and not any(re.match(r"[0-9]{2}-[0-9]{2}-[0-9]{2}\b", c) for c in cells):
        orders.remove("ymd")  # a two-digit year leads only in shortened ISO dates
    readings = {each: [_parse_date(cell, each) for cell in cells] for each in orders}
    readable = [any(dates) for dates in zip(*readings.values(), strict=True)]
    fitting = [dates for dates in readings.values() if list(map(bool, dates)) == readable]
    if fitting and all(dates == fitting[0] for dates in fitting):
        return fitting[0]
    rivals = zip(cells, *(fitting or readings.values()), strict=True)
    example = next(cell for cell, *dates in rivals if len(set(dates)) > 1)
    cause = "could have the day or the month first" if fitting else "mix day-first and month-first"
    raise InputError(
        f"dates such as {example!r} {cause}. Say which with --date-order dmy, mdy or ymd "
        "(date_order= in Python)."
    )


def _parse_date(cell: str, order: str) -> date | None:
    text = _TIME_OF_DAY.sub("", cell.lower())
    if digits := re.fullmatch(r"([0-9]{5}|[0-9]{8})(?:[.,][0-9]*)?", text):
        if len(digits[1]) == 5:
            return _SPREADSHEET_EPOCH + timedelta(days=int(digits[1]))
        return _calendar_date(text[:4], text[4:6], text[6:8])
    if numbers := _THREE_NUMBERS.fullmatch(text):
        parts = dict(zip("ymd" if len(numbers[1]) == 4 else order, numbers.groups(), strict=True))
        return _calendar_date(parts["y"], parts["m"], parts["d"])
    months = [word[:3] for word in re.findall("[a-z]+", text) if word[:3] in _MONTHS]
    others = re.findall("[0-9]+", text)
    if len(months) != 1 or len(others) != 2:
        return None
    year_first = len(others[0]) == 4 or (order == "ymd" and len(others[1]) < 4)
    year, day = others if year_first else reversed(others)
    return _calendar_date(year, str(_MONTHS.index(months[0]) + 1), day)


def _calendar_date(year: str, month: str, day: str) -> date | None:
    if len(year) == 2:
        year = ("19" if year >= "69" else "20") + year  # as POSIX reads %y
    with suppress(ValueError):
        if len(year) == 4 and len(day) <= 2 and "1700" <= year <= "2200":
            return date(int(year), int(month), int(day))
    return None
