"""Reading a site's columns as numbers, days or labels."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from torch_spahm.datasets._cells import is_number
from torch_spahm.datasets._frames import bare_amount
from torch_spahm.datasets._table import Spelling, Table, respelled
from torch_spahm.errors import InputError

_LIKE_A_DATE = re.compile(
    r"\d+\W\d+\W+\d+|\d+年|\d\W?[A-Za-z]{3,9}\W*\d|[A-Za-z]{3,9}\W+\d+\w*\W+\d"
)
_TRUTH = {"false": "0.0", "true": "1.0"}


def take(table: Table, rows: np.ndarray) -> Table:
    return replace(table, cells=table.cells.iloc[rows])


def labels(table: Table, column: str) -> pd.Categorical:
    """Return a column as text, "" where blank. Whole numbers get no decimal point."""
    cells = table.cells[column]
    return respelled(cells, str if cells.dtype == "category" else lambda c: c.removesuffix(".0"))


def label_key(label: str) -> str:
    """Reduce a label to what tells it apart: sites write ``Yes`` or ``yes``; 1, 1.0 or True."""
    with suppress(ValueError):
        if is_number(label) and abs(float(label)) < 2**53:
            return repr(float(label))
    return _TRUTH.get(label.casefold(), label.casefold())


def positions(found: pd.Categorical, levels: list[str]) -> np.ndarray:
    """Return each label's position in `levels`, or -1."""
    at = {label_key(level): position for position, level in enumerate(levels)}
    return np.array([*(at.get(label_key(each), -1) for each in found.categories), -1])[found.codes]


def looks_like_dates(table: Table, column: str) -> bool:
    """Whether most of a column could be dates. Only then may an ambiguous one stop the reading."""
    if (cells := table.cells[column]).dtype != "category":
        return False
    some = cells[cells != ""].head(200).tolist()
    # 1,234.50 has three groups of digits too.
    dates = [
        cell for cell in some if _LIKE_A_DATE.search(cell) and not is_number(bare_amount(cell))
    ]
    return 2 * len(dates) > len(some)


def days(table: Table, column: str) -> np.ndarray:
    """Return a column as days since 1970, with NaN where a cell is not a date."""
    text = replace(table, cells=pd.DataFrame({column: labels(table, column)}))
    times = text.times(column)
    if table.spelling.date_order and np.isnat(times).any():
        # One site's ambiguous dates need the order, which another's may plainly contradict.
        with suppress(InputError):
            own = replace(text, spelling=Spelling()).times(column)
            times = own if 0.9 * (~np.isnat(own)).sum() > (~np.isnat(times)).sum() else times
    return (times - np.datetime64("1970")) / np.timedelta64(1, "D")
