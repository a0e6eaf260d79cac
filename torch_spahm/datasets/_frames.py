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
from pandas.api.types import is_list_like

from torch_spahm._storage import PathLike
from torch_spahm.datasets._cells import as_cell, is_number, name_key, tidy
from torch_spahm.datasets._files import decompressed, peek, reporting_damage
from torch_spahm.datasets._layout import layout_by_names
from torch_spahm.datasets._names import require, resolve
from torch_spahm.datasets._table import Spelling, Table, amounts, is_filled, read_table, respelled
from torch_spahm.datasets._totals import without_totals
from torch_spahm.errors import FormatError, InputError

_PARQUET, _ZIP, _OLD_WORKBOOK = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_TOP = 60  # rows of a sheet, among which its header is
# "None" is not among them: it is an everyday category.
_MISSING = re.compile(r"|-+|\?|\.|—|na|n/a|n\.a\.|nan|nat|null|<na>|\\n|#n/a|#[a-z/0]+[!?]", re.I)


def as_delimited(
    packed: IO[bytes], name: str, sheet: str | None = None, keys: Collection[str] = ()
) -> IO[bytes]:
    """Unpack a file, and write a workbook's `sheet` as CSV, so that one reader finds tables.

    By default that is the first sheet with most of the columns whose name `keys` are given.
    """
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
    used = {str(title): own for title, own in sheets.items() if not own.empty}
    hits = {
        title: len({name_key(str(cell)) for cell in own.head(_TOP).to_numpy().flat} & {*keys})
        for title, own in used.items()
    }
    best = [title for title in used if hits[title] == max(hits.values())]
    if sheet is not None and not (best := [*resolve([sheet], used).values()]):
        raise InputError(f"{name} has no sheet {sheet!r}. It has {', '.join(used) or 'none'}.")
    if len(best) > 1:
        warnings.warn(f"{name}: read only the sheet {best[0]!r}, of {len(used)}.", stacklevel=2)
    cells = used[best[0]].map(lambda cell: tidy(as_cell(cell))) if best else pd.DataFrame()
    return io.BytesIO(cells.to_csv(sep="\t", header=False, index=False).encode())


def is_parquet(path: PathLike) -> bool:
    with Path(path).expanduser().open("rb") as file:
        return file.read(4) == _PARQUET


def read_parquet(path: PathLike) -> pd.DataFrame | None:
    """Return the file's frame, or None if it is not Parquet."""
    if not is_parquet(path):
        return None
    try:
        return pd.read_parquet(Path(path).expanduser())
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
    wanted = [*known, *verbatim]
    if isinstance(source, pd.DataFrame):
        return _as_table(_without_lists(source, name, wanted), name, spelling, literal)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{name}: expected a data frame or a path, got {type(source).__name__}.")
    path = Path(source)
    name, keys = str(path), {*map(name_key, wanted)} - {""}
    if (frame := read_parquet(path)) is not None:
        return _as_table(_without_lists(frame, name, wanted), name, spelling, literal)
    with Path(path).expanduser().open("rb") as file, reporting_damage(name):
        table, layout = read_table(
            as_delimited(file, name, spelling.sheet, keys),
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
    if cells.dtypes.eq("category").all():  # joined files repeat their header
        cells = cells[~(cells == cells.columns).all(axis=1)]
    return without_totals(_as_table(cells, name, table.spelling, literal))


def _without_lists(frame: pd.DataFrame, name: str, wanted: Iterable[str]) -> pd.DataFrame:
    """Drop the columns whose cells are lists or records, unless they were asked for."""
    is_nested = np.array(
        [
            own.dtype.kind in "OV" and any(map(is_list_like, own.dropna()[:1]))
            for _, own in frame.items()
        ],
        bool,
    )
    for column in map(str, frame.columns[is_nested]):
        fault = f"{name}: the column {column!r} holds lists, and not one value a cell"
        if resolve(wanted, [column]):
            raise InputError(f"{fault}. Spread it over columns, or leave it out.")
        warnings.warn(f"{fault}, so it is left out.", stacklevel=3)
    return frame.loc[:, ~is_nested] if is_nested.any() else frame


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
