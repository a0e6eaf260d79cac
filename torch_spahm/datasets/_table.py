"""The one reader of delimited text, for files as people save them.

pandas parses every column that holds plain numbers. Other cells are held as categories of text, so
each distinct spelling is parsed once and a table of millions of rows stays quick and small.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import pandas as pd

from torch_spahm.datasets import _cells
from torch_spahm.datasets._files import as_text
from torch_spahm.datasets._layout import Layout, layout_by_names, with_row_names
from torch_spahm.errors import FormatError, InputError

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 60, 1 << 16
_NEGATIVE = re.compile(r"^\((.+)\)$|^(.*\d)-$")  # an accountant's minus
_CURRENCY = re.compile(r"^([+-]?)[$€£¥] ?(?=[-+.\d])|(?<=\d) ?[$€£¥%]$")
_DECORATED = re.compile(r"[$€£¥%)]|-$", re.MULTILINE)  # what either of those needs


@dataclass(frozen=True)
class Spelling:
    """The user's word on what a file leaves ambiguous. None means: infer it, or refuse."""

    date_order: str | None = None
    decimal: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.date_order not in (None, *_cells.DATE_ORDERS):
            raise InputError(f"Expected a date order of dmy, mdy or ymd, got {self.date_order!r}.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"Expected a decimal mark of '.' or ',', got {self.decimal!r}.")


@dataclass
class Table:
    """A file's columns, each float64 or categorical text, by line number, without blank rows."""

    name: str
    cells: pd.DataFrame
    spelling: Spelling

    def text(self, column: str | int, respell: Callable[[str], str] = str) -> pd.Categorical:
        """Return a column of text, with `respell` applied to each distinct cell."""
        with naming(self.name):
            return respelled(self.cells[column], respell)

    def numbers(self, column: str | int) -> np.ndarray:
        """Return a column as float64, with NaN where a cell is not a finite number."""
        values = self._parsed(column, lambda cells: _cells.parse_numbers(cells, lambda: self._mark))
        return np.where(np.isfinite(values), values, np.nan)

    def times(self, column: str | int) -> np.ndarray:
        """Return a column of text as datetime64[s], with NaT where a cell is not a date."""
        return self._parsed(
            column, lambda cells: _cells.parse_dates(cells, self.spelling.date_order)
        )

    @cached_property
    def _mark(self) -> str | None:
        return self.spelling.decimal or _cells.decimal_mark(_spellings(self.cells))

    def _parsed(self, column: str | int, parse: Callable[[list[str]], Any]) -> np.ndarray:
        if (cells := self.cells[column]).dtype != "category":
            return cells.to_numpy()
        with naming(self.name):
            return np.asarray(parse([*cells.cat.categories, ""]))[cells.cat.codes]


def read_columns(
    file: IO[bytes], name: str, columns: Mapping[str, Sequence[str]], spelling: Spelling
) -> Table:
    """Read as text those of `columns` that the file has. Each maps to other names, best first."""
    keys = {own: [*map(_cells.name_key, (own, *others))] for own, others in columns.items()}
    known = set(chain.from_iterable(keys.values()))
    table, layout = read_table(file, name, lambda top: layout_by_names(top, known), spelling, None)
    present = [_cells.name_key(each) for each in layout.names or []]
    chosen = []
    for own, candidates in keys.items():
        if key := next((key for key in candidates if key in present), None):
            first, *twins = (at for at, each in enumerate(present) if each == key)
            if any(table.cells[at].tolist() != table.cells[first].tolist() for at in twins):
                raise FormatError(f"{name} has two different columns named {own}. Remove one.")
            chosen.append((first, own))
    return Table(name, pd.DataFrame({own: table.cells[at] for at, own in sorted(chosen)}), spelling)


def read_table(
    file: IO[bytes],
    name: str,
    find_layout: Callable[[list[str]], Layout],
    spelling: Spelling,
    verbatim: Collection[str] | None = (),
) -> tuple[Table, Layout]:
    """Read into the columns 0, 1, ... Those with a name key in `verbatim`, or all, stay text."""
    with as_text(file, name) as text:
        # Even a very wide file shows its header and two rows.
        top = [*text.readlines(_SAMPLE_CHARACTERS), *islice(iter(text.readline, ""), 2)]
        del top[_SAMPLE_LINES:]
        with naming(name):
            layout = with_row_names(find_layout(top), top)
        names, sample = layout.names, layout.sample
        width = max(map(len, [names or [""], *sample]))
        mark = spelling.decimal or _cells.decimal_mark(chain.from_iterable(sample))
        if verbatim is not None and mark != layout.separator:
            kept = [at for at, each in enumerate(names or []) if _cells.name_key(each) in verbatim]
            cells = _parse(text, name, layout, width, dict.fromkeys(kept, object), mark)
            if mark or not any("," in cell for cell in _spellings(cells)):
                return Table(name, cells, Spelling(spelling.date_order, mark)), layout
        # Cells further down settle the decimal mark, which pandas would have to know beforehand.
        return Table(name, _parse(text, name, layout, width, object, None), spelling), layout


def _parse(
    text: IO[str], name: str, layout: Layout, width: int, dtype: Any, mark: str | None
) -> pd.DataFrame:
    text.seek(0)
    for _ in range(layout.start):
        text.readline()
    try:
        raw = pd.read_csv(
            text,
            sep=r"\s+" if layout.separator == " " else layout.separator,
            names=range(width + 1),  # a spare, to see a cell too many
            dtype=dtype or None,
            decimal=mark or ".",
            low_memory=dtype is object,  # or each chunk would get its own types
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        if found := re.search(r"in line (\d+)", str(error)):
            raise _too_many_cells(name, int(found[1]) + layout.start) from error
        raise FormatError(f"{name} is not a table: is a quotation mark left open?") from error
    if not isinstance(raw.index, pd.RangeIndex):  # pandas made an index of the surplus cells
        raise _too_many_cells(name, layout.start + 1)
    plain = raw.select_dtypes("number")
    words = {at: respelled(raw[at], _cells.tidy) for at in raw.columns.difference(plain.columns)}
    numbers = pd.DataFrame(plain.to_numpy(np.float64), columns=plain.columns)
    cells = pd.concat([numbers, pd.DataFrame(words)], axis=1)[raw.columns]
    cells.index = raw.index + layout.start + 1
    filled = is_filled(cells)
    for line in cells.index[np.asarray(filled[:, len(layout.names or range(width)) :].any(1))][:1]:
        raise _too_many_cells(name, line)
    return cells.iloc[np.flatnonzero(filled.any(1))]


def amounts(table: Table, column: str) -> np.ndarray:
    """Return a column's numbers, also where they carry a currency or a per cent sign."""
    spellings = getattr(table.cells[column].dtype, "categories", ())
    if not _DECORATED.search("\n".join(spellings)):
        return table.numbers(column)
    bare = table.text(column, bare_amount)
    return Table(table.name, table.cells.assign(**{column: bare}), table.spelling).numbers(column)


def bare_amount(cell: str) -> str:
    """Respell ``($1.50)`` or ``1.50-`` as ``-1.50``."""
    return _CURRENCY.sub(r"\1", _NEGATIVE.sub(r"-\1\2", cell))


def is_filled(cells: pd.DataFrame) -> np.ndarray:
    return (cells.notna() & (cells != "")).to_numpy(bool)


@contextmanager
def naming(file: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def respelled(cells: pd.Series, respell: Callable[[str], str]) -> pd.Categorical:
    """Return the cells as text, "" where missing, with `respell` applied to each distinct one."""
    old_codes, spellings = pd.factorize(cells, use_na_sentinel=False)
    texts = np.where(pd.isna(spellings), "", np.asarray(spellings, dtype=object))
    codes, distinct = pd.factorize(np.array([respell(str(each)) for each in texts], dtype=object))
    return pd.Categorical.from_codes(codes[old_codes], pd.Index(distinct, dtype=object))


def _spellings(cells: pd.DataFrame) -> Iterator[str]:
    for dtype in cells.dtypes:
        yield from getattr(dtype, "categories", ())


def _too_many_cells(name: str, line: int) -> FormatError:
    return FormatError(
        f"{name}, line {line}: more cells than the table has columns. "
        "Put quotation marks around any cell that holds the separator."
    )
