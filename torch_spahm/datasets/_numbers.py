"""A table of numbers only, without the labels that other tools put on its rows."""

import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from torch_spahm._storage import PathLike
from torch_spahm.datasets._cells import is_number, is_whole, name_key
from torch_spahm.datasets._files import reporting_damage
from torch_spahm.datasets._frames import as_delimited
from torch_spahm.datasets._layout import Rows, layout_by_numbers
from torch_spahm.datasets._table import Spelling, is_filled, read_table
from torch_spahm.errors import FormatError, InputError

INDEX_NAME = re.compile(r"(unnamed[0-9]*|index|level0|rownames?)?")
_COUNTER_NAMES = {"id", "row", "no", "n"}
FIT_HINT = "If these are rows of data, and not a model's parameters, use torch-spahm fit."


def read_numbers(
    path: PathLike,
    *,
    header: bool | None = None,
    index: bool | None = None,
    decimal: str | None = None,
) -> pd.DataFrame:
    """Read a table of numbers as float64. Without a header its columns are named 0, 1, ...

    Index columns are left out. A line with no number in it is dropped, with a warning; any other
    cell that is not a finite number is an error. `header` and `index` override the guesses.
    """
    name, spelling = str(path), Spelling(decimal=decimal)
    with Path(path).expanduser().open("rb") as file, reporting_damage(name):
        table, layout = read_table(
            as_delimited(file, name),
            name,
            lambda top: layout_by_numbers(top, header, decimal),
            spelling,
        )
    cells, labels = table.cells, dict(enumerate(layout.names or []))
    heading = "".join(labels.values())
    if cells.empty and not (heading.isprintable() and (heading.isascii() or len(labels) > 1)):
        raise FormatError(
            f"{name}: expected a table of numbers, got a binary file of unknown kind."
        )
    values = cells.select_dtypes("number").reindex(columns=cells.columns).to_numpy(float, copy=True)
    for at in map(int, cells.select_dtypes("category").columns):
        values[:, at] = table.numbers(at)
    filled = is_filled(cells)
    columns = [at for at in range(cells.shape[1]) if labels.get(at) or filled[:, at].any()]
    sample = [row for row in layout.sample if any(map(is_number, row))]
    while (
        len(columns) > 1
        and index is not False
        and INDEX_NAME.fullmatch(name_key(labels.get(columns[0], "x")))
    ):
        del columns[0]
    if columns[:1] == [0] and len(columns) > 1 and index is not False:
        is_index = index or _is_index(name, labels.get(0), values[:, 0], sample)
        columns = columns[is_index:]

    bad = ~np.isfinite(values[:, columns])
    wordy = [
        row
        for row in np.flatnonzero(bad.all(1)).tolist()
        if not any(is_number(str(cell)) for cell in cells.iloc[row].iloc[columns].dropna())
    ]
    if wordy and len(wordy) == len(cells):
        raise FormatError(f"{name}: expected a table of numbers, but found no number in it.")
    bad[wordy] = False
    for row, column in np.argwhere(bad)[:1]:
        cell = cells.iloc[row, columns[column]]
        raise FormatError(
            f"{name}, line {cells.index[row]}, column {columns[column] + 1}: expected a finite "
            f"number, got {'' if pd.isna(cell) else str(cell)!r}. {FIT_HINT * bool(labels)}".strip()
        )
    if wordy:
        first = cells.index[wordy[0]]
        message = f"{name}: dropped {len(wordy)} line(s) with no number, first line {first}."
        warnings.warn(message, stacklevel=2)
    if not labels and header is None and _may_be_labels(sample):
        raise InputError(
            f"{name}: line {cells.index[0]} has rising whole numbers, unlike the rest, so could "
            "be data or a header. Say which with --header or --no-header (header= in Python)."
        )
    names = [labels.get(at, "") for at in columns] if labels else None
    return pd.DataFrame(np.delete(values[:, columns], wordy, axis=0), columns=names)


def _is_index(file: str, name: str | None, values: np.ndarray, sample: Rows) -> bool:
    """Whether the first column labels the rows: with distinct words, or by counting them."""
    firsts, values = [row[0] for row in sample], np.sort(values[~np.isnan(values)])
    if not len(values):
        return len(set(firsts)) == len(firsts) > (name is None)
    counts_rows = values[0] in (0, 1) and bool((np.diff(values) == 1).all())
    if counts_rows and name_key(name or "") in _COUNTER_NAMES:
        return True
    stands_out = all(map(is_whole, firsts)) and not all(is_whole(row[-1]) for row in sample)
    if len(values) < 3 or not (stands_out and np.diff(values).all() and (counts_rows or name)):
        return False
    dropped = counts_rows and name is not None
    fate = "counts the rows, and is left out" if dropped else "may be an index, but is kept"
    warnings.warn(
        f"{file}: the first column {fate}. "
        "Say whether it is an index with --index or --no-index (index= in Python).",
        stacklevel=3,
    )
    return dropped


def _may_be_labels(sample: Rows) -> bool:
    """Whether rising whole numbers stand above rows in which no cell is a bare integer."""
    if len(sample) < 2 or not all(map(is_whole, sample[0])) or len(sample[0]) < 2:
        return False
    first = [*map(int, sample[0])]
    rises = first == sorted(set(first)) and min(len(first), len(sample)) > 2
    is_alone = not any(is_whole(cell) for row in sample[1:] for cell in row)
    return is_alone and (rises or first == [*range(len(first))])
