"""Tables of mixed columns, from delimited text, Parquet or a workbook, as typed data frames."""

import io
import os
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from torch_spahm._storage import PathLike
from torch_spahm.datasets._cells import as_cell, is_number, name_key, tidy
from torch_spahm.datasets._files import decompressed, peek, reporting_damage
from torch_spahm.datasets._layout import layout_by_names
from torch_spahm.datasets._names import require, resolve
from torch_spahm.datasets._table import Spelling, Table, is_filled, read_table, respelled
from torch_spahm.errors import FormatError, InputError

_PARQUET, _ZIP, _OLD_WORKBOOK = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
# "None" is not among them: it is an everyday category.
_MISSING = re.compile(r"|-+|\?|\.|—|na|n/a|n\.a\.|nan|nat|null|<na>|\\n|#n/a|#[a-z/0]+[!?]", re.I)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.I)
_NEGATIVE = re.compile(r"^\((.+)\)$|^(.*\d)-$")  # an accountant's minus
_CURRENCY = re.compile(r"^([+-]?)[$€£¥] ?(?=[-+.\d])|(?<=\d) ?[$€£¥%]$")


def as_delimited(packed: IO[bytes], name: str) -> IO[bytes]:
    """Unpack a file, and write a workbook's first sheet as CSV, so that one reader finds tables."""
    file = decompressed(packed)
    if peek(file, 4) not in (_ZIP, _OLD_WORKBOOK):
        return file
    from python_calamine import CalamineError

    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # at pandas
            sheets = pd.read_excel(
                file, None, header=None, dtype=object, na_filter=False, engine="calamine"
            )
    except (CalamineError, ValueError, zipfile.BadZipFile) as error:
        raise FormatError(
            f"{name} is a damaged workbook, or a zip file to unpack ({error})."
        ) from error
    used = [title for title, sheet in sheets.items() if not sheet.empty]
    if len(used) > 1:
        warnings.warn(f"{name}: read only the sheet {used[0]!r}, of {len(used)}.", stacklevel=2)
    cells = sheets[used[0]].map(lambda cell: tidy(as_cell(cell))) if used else pd.DataFrame()
    return io.BytesIO(cells.to_csv(sep="\t", header=False, index=False).encode())


def read_parquet(path: PathLike) -> pd.DataFrame | None:
    """Return the file's frame, or None if it is not Parquet."""
    with Path(path).expanduser().open("rb") as file:
        if file.read(4) != _PARQUET:
            return None
    try:
        return pd.read_parquet(path)
    except (ValueError, OSError) as error:
        raise FormatError(f"{path} is a damaged Parquet file ({error}).") from error


def load_table(
    source: Any,
    name: str,
    spelling: Spelling,
    known: Collection[str],
    verbatim: Collection[str],
    literal: Collection[str] = (),
) -> Table:
    """Take a data frame, which errors call `name`, or read a file with a header.

    The `known` names help to find that header, and the `verbatim` columns keep their spelling.
    So do the `literal` ones, in which even NA is a name and not a blank.
    """
    verbatim = [*verbatim, *literal]
    if isinstance(source, pd.DataFrame):
        return _as_table(source, name, spelling, literal)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{name}: expected a data frame or a path, got {type(source).__name__}.")
    path = Path(source)
    name, keys = str(path), {*map(name_key, (*known, *verbatim))} - {""}
    if (frame := read_parquet(path)) is not None:
        return _as_table(frame, name, spelling, literal)
    with Path(path).expanduser().open("rb") as file, reporting_damage(name):
        table, layout = read_table(
            as_delimited(file, name),
            name,
            lambda top: layout_by_names(top, keys),
            spelling,
            {*map(name_key, verbatim)} - {""},
        )
    names = layout.names or []
    if not "".join(names).isprintable() or all(is_number(each) or not each for each in names):
        raise FormatError(f"{name}: expected a table with a row of column names, found none.")
    cells = table.cells.iloc[:, : len(names)].set_axis(names, axis=1)
    cells = cells.loc[:, is_filled(cells).any(0) | (cells.columns != "")]
    return _as_table(_without_furniture(cells, name), name, table.spelling, literal)


def _without_furniture(cells: pd.DataFrame, name: str) -> pd.DataFrame:
    """Drop the headers that joined files repeat, and a last row of totals."""
    if cells.dtypes.eq("category").all():
        cells = cells[~(cells == cells.columns).all(axis=1)]
    label = str(cells.iloc[-1, 0]) if len(cells) > 1 else ""
    if _TOTAL.fullmatch(label) and (cells.iloc[:-1, 0] != label).all():
        warnings.warn(f"{name}: dropped the last row, {label!r}.", stacklevel=2)
        return cells.iloc[:-1]
    return cells


def _as_table(frame: pd.DataFrame, name: str, spelling: Spelling, literal: Iterable[str]) -> Table:
    """Hold a frame's columns as a file's are: float64 or text, and "" for any mark of a blank."""
    if any(level is not None for level in frame.index.names):
        frame = frame.reset_index([n for n in frame.index.names if n not in (None, *frame.columns)])
    names = [tidy(str(each)) for each in frame.columns]
    for twin in [each for each, count in Counter(names).items() if count > 1 and each][:1]:
        raise FormatError(f"{name} has two columns named {twin!r}. Rename or remove one.")
    cells: dict[str, Any] = {}
    literal = resolve(literal, names).values()
    for own, (_, column) in zip(names, frame.items(), strict=True):
        if column.dtype.kind in ("f" if own in literal else "iuf"):  # a float would round a long id
            cells[own] = column.to_numpy(np.float64, na_value=np.nan)
        else:
            if isinstance(column.dtype, pd.DatetimeTZDtype):
                column = column.dt.tz_convert(None)
            column = column.map(as_cell, "ignore") if column.dtype == object else column
            cells[own] = respelled(column, tidy if own in literal else _blanked)
    return Table(name, pd.DataFrame(cells, index=range(len(frame))), spelling)


def _blanked(cell: str) -> str:
    return "" if _MISSING.fullmatch(cell := tidy(cell)) else cell


def read_rows(path: PathLike, columns: str | Iterable[str]) -> np.ndarray:
    """Read columns of numbers from a CSV, Parquet or Excel file, as (N, D) in the order asked for.

    Args:
        columns: Their names, in a list or separated by commas.

    Raises:
        InputError: If a column is absent, or a cell is not a number.
    """
    names = [*filter(None, map(tidy, columns.split(",") if isinstance(columns, str) else columns))]
    if not names:
        raise InputError(f"Expected the names of the columns to read from {path}, got none.")
    table = load_table(path, str(path), Spelling(), names, ())
    rows = np.column_stack(
        [amounts(table, require(n, table.cells.columns, table.name)) for n in names]
    )
    for row, column in np.argwhere(np.isnan(rows))[:1]:
        raise InputError(f"{path}, row {row + 1} of data: expected a number as {names[column]!r}.")
    return rows


def amounts(table: Table, column: str) -> np.ndarray:
    """Return a column's numbers, also where they carry a currency or a per cent sign."""
    if table.cells[column].dtype != "category":
        return table.numbers(column)
    bare = table.text(column, bare_amount)
    return Table(table.name, table.cells.assign(**{column: bare}), table.spelling).numbers(column)


def bare_amount(cell: str) -> str:
    """Respell ``($1.50)`` or ``1.50-`` as ``-1.50``."""
    return _CURRENCY.sub(r"\1", _NEGATIVE.sub(r"-\1\2", cell))
