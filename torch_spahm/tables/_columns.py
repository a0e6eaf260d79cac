"""Reading a site's columns as labels."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from torch_spahm.datasets._cells import is_number
from torch_spahm.datasets._table import Table, respelled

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
