"""The one reader of delimited text, for files as people save them.

Cells are held as categories of text, so each distinct spelling is parsed once and a table of
millions of rows stays quick and small.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from torch_spahm._storage import PathLike
from torch_spahm.datasets import _cells
from torch_spahm.datasets._files import as_text, decompressed, reporting_damage
from torch_spahm.datasets._layout import Layout, layout_by_names, layout_by_numbers
from torch_spahm.errors import FormatError, InputError

_SAMPLE_LINES = 60
_INDEX_NAMES = {"", "unnamed0", "index"}
_COUNTER_NAMES = {"id", "row", "no", "n"}


@dataclass(frozen=True)
class Spelling:
    """The user's word on what a file leaves ambiguous. None means: infer it, or refuse."""

    date_order: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.date_order not in (None, *_cells.DATE_ORDERS):
            raise InputError(f"Expected a date order of dmy, mdy or ymd, got {self.date_order!r}.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"Expected a decimal mark of '.' or ',', got {self.decimal!r}.")


@dataclass
class Table:
    """A file's cells as categorical text, indexed by line number, without its blank rows."""

    name: str
    cells: pd.DataFrame
    spelling: Spelling

    def text(self, column: str | int, respell: Callable[[str], str] = str) -> pd.Categorical:
        """Return a column, with `respell` applied to each distinct cell."""
        with _naming(self.name):
            return _respelled(self.cells[column], respell)

    def numbers(self, column: str | int) -> np.ndarray:
        """Return a column as float64, with NaN where a cell is not a finite number."""
        distinct, codes = self._distinct(column)
        with _naming(self.name):
            values = np.array([_cells.parse_number(cell, self._decimal) for cell in distinct])
        return np.where(np.isfinite(values), values, np.nan)[codes]

    def dates(self, column: str | int) -> np.ndarray:
        """Return a column as datetime64[D], with NaT where a cell is not a date."""
        distinct, codes = self._distinct(column)
        with _naming(self.name):
            dates = _cells.parse_dates(distinct, self.spelling.date_order)
        return np.array(dates, dtype="datetime64[D]")[codes]

    @cached_property
    def _decimal(self) -> str | None:
        everything = chain.from_iterable(self._distinct(column)[0] for column in self.cells.columns)
        return self.spelling.decimal or _cells.decimal_mark(everything)

    def _distinct(self, column: str | int) -> tuple[list[str], np.ndarray]:
        cells = self.cells[column].cat
        return cells.categories.tolist(), cells.codes.to_numpy()


def read_columns(
    file: IO[bytes], name: str, columns: Mapping[str, Sequence[str]], spelling: Spelling
) -> Table:
    """Read those of `columns` that the file has. Each maps to its other names, best first."""
    keys = {own: [*map(_cells.name_key, (own, *others))] for own, others in columns.items()}
    known = set(chain.from_iterable(keys.values()))
    cells, names = _read(file, name, lambda lines: layout_by_names(lines, known))
    present = [_cells.name_key(each) for each in names or []]
    chosen = {}
    for own, candidates in keys.items():
        if key := next((key for key in candidates if key in present), None):
            first, *twins = (cells[at] for at, each in enumerate(present) if each == key)
            if any(twin.tolist() != first.tolist() for twin in twins):
                raise FormatError(f"{name} has two different columns named {own}. Remove one.")
            chosen[own] = first
    return Table(name, pd.DataFrame(chosen), spelling)


def read_numbers(
    path: PathLike, *, header: bool | None = None, decimal: str | None = None
) -> pd.DataFrame:
    """Read a table of numbers as float64. Without a header its columns are named 0, 1, ...

    An index column is left out. A line with no number in it is dropped, with a warning; any
    other cell that is not a finite number is an error.
    """
    name, spelling = str(path), Spelling(decimal=decimal)
    with Path(path).open("rb") as file, reporting_damage(name):
        cells, names = _read(
            decompressed(file), name, lambda top: layout_by_numbers(top, header, decimal)
        )
    table = Table(name, cells, spelling)
    labels = dict(enumerate(names or []))
    columns = [at for at in range(cells.shape[1]) if labels.get(at) or (cells[at] != "").any()]
    if names and len(columns) > 1 and columns[0] == 0 and _is_index(names[0], table.numbers(0)):
        del columns[0]
    values = pd.DataFrame({at: table.numbers(at) for at in columns}, index=cells.index)
    wordy = [
        line
        for line in values.index[values.isna().all(axis=1)]
        if not any(map(_cells.is_number, cells.loc[line, columns]))
    ]
    values = values.drop(index=wordy)
    if wordy and values.empty:
        raise FormatError(f"{name}: expected a table of numbers, but found no number in it.")
    for row, column in np.argwhere(values.isna().to_numpy())[:1]:
        line, at = values.index[row], columns[column]
        raise FormatError(
            f"{name}, line {line}, column {at + 1}: expected a finite number, "
            f"got {cells.loc[line, at]!r}."
        )
    if wordy:
        message = f"{name}: dropped {len(wordy)} line(s) with no number, first line {wordy[0]}."
        warnings.warn(message, stacklevel=2)
    if names is None and header is None and _may_be_labels(cells[columns]):
        raise InputError(
            f"{name}: line {cells.index[0]} counts up from 0, so it could be data or the column "
            "labels that pandas writes. Say which with --header or --no-header (header= in Python)."
        )
    values.columns = pd.Index(
        [labels.get(at, "") for at in columns] if names else range(len(columns))
    )
    return values.reset_index(drop=True)


def _read(
    file: IO[bytes], name: str, find_layout: Callable[[list[str]], Layout]
) -> tuple[pd.DataFrame, list[str] | None]:
    """Return the tidied cells, in columns 0, 1, ..., and the header's names."""
    with as_text(file, name) as text:
        with _naming(name):
            layout = find_layout(list(islice(text, _SAMPLE_LINES)))
        text.seek(0)
        for _ in range(layout.start):
            text.readline()
        try:
            raw = pd.read_csv(
                text,
                sep=r"\s+" if layout.separator == " " else layout.separator,
                names=range(layout.width + 1),  # a spare, to see a cell too many
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pd.errors.ParserError as error:
            found = re.search(r"in line (\d+)", str(error))
            if found:
                raise _too_many_cells(name, int(found[1]) + layout.start) from error
            raise FormatError(f"{name} is not a table: is a quotation mark left open?") from error
    if not isinstance(raw.index, pd.RangeIndex):  # pandas made an index of the surplus cells
        raise _too_many_cells(name, layout.start + 1)
    lines = pd.RangeIndex(len(raw)) + layout.start + 1
    cells = pd.DataFrame(
        {at: _respelled(raw.pop(at), _cells.tidy) for at in raw.columns}, index=lines
    )
    filled = cells != ""
    used = filled.any(axis=1)
    cells, filled, names = cells[used], filled[used], layout.names
    if names is not None and _has_row_names(cells, len(names)):
        names = ["", *names]
    surplus = filled.iloc[:, layout.width if names is None else len(names) :].any(axis=1)
    if surplus.any():
        raise _too_many_cells(name, cells.index[surplus][0])
    return cells, names


@contextmanager
def _naming(file: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _respelled(cells: pd.Series, respell: Callable[[str], str]) -> pd.Categorical:
    old_codes, spellings = pd.factorize(cells)
    codes, distinct = pd.factorize(np.array([*map(respell, spellings)], dtype=object))
    return pd.Categorical.from_codes(codes[old_codes], pd.Index(distinct, dtype=object))


def _too_many_cells(name: str, line: int) -> FormatError:
    return FormatError(
        f"{name}, line {line}: more cells than the table has columns. "
        "Put quotation marks around any cell that holds the separator."
    )


def _has_row_names(cells: pd.DataFrame, named: int) -> bool:
    """R's write.table numbers the rows from 1 in a column that the header leaves out."""
    if cells.empty or not (cells[named] != "").any():
        return False
    return cells[0].tolist() == [str(row + 1) for row in range(len(cells))]


def _is_index(name: str, values: np.ndarray) -> bool:
    key, values = _cells.name_key(name), np.sort(values[~np.isnan(values)])
    counts_rows = len(values) == 0 or (values[0] in (0, 1) and (np.diff(values) == 1).all())
    return key in _INDEX_NAMES or (key in _COUNTER_NAMES and bool(counts_rows))


def _may_be_labels(cells: pd.DataFrame) -> bool:
    """Whether a first row of 0, 1, ... stands above rows in which no cell is a bare integer."""
    if min(cells.shape) < 2 or cells.iloc[0].tolist() != [*map(str, range(cells.shape[1]))]:
        return False
    return not any(cell.lstrip("-").isdecimal() for cell in cells.iloc[1:].to_numpy().flat)
