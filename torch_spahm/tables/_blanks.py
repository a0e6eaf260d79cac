"""Values that stand for a blank: those that a user names, and a -999 far from its column."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from torch_spahm.datasets._cells import is_number, parse_number
from torch_spahm.datasets._names import resolve
from torch_spahm.datasets._table import Table, amounts
from torch_spahm.errors import InputError

_NINES = np.array([99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 99999, 999999, 9999999])
_CODES = np.concatenate([-_NINES, _NINES[_NINES >= 999]])
_LIKE_A_CODE = re.compile(r"-?99[9.,0]*")
_FAR = 3  # times the range of the other values
_ENOUGH = 10  # other values to tell their range by


def with_blanks(
    table: Table, columns: Iterable[str], missing: Collection[str]
) -> tuple[Table, list[str]]:
    """Blank such cells in `columns`, and return a note on each guess.

    Each of `missing` is a value, or ``COLUMN=VALUE``.
    """
    changed, notes = {}, []
    for name in columns:
        cells = table.cells[name]
        split = (mark.rpartition("=") for mark in missing)
        marks = [value for column, _, value in split if not column or resolve([column], [name])]
        is_text = cells.dtype == "category"
        is_blank = np.zeros(len(cells), bool)
        if is_text:
            folded = {mark.casefold() for mark in marks}
            is_blank |= cells.isin([c for c in cells.cat.categories if c.casefold() in folded])
        numbers = [parse_number(mark, ".") for mark in marks if is_number(mark)]
        if numbers or not is_text or any(map(_LIKE_A_CODE.fullmatch, cells.cat.categories)):
            with suppress(InputError):  # an ambiguous column is refused where it is read
                values = amounts(table, name)
                is_blank |= np.isin(values, numbers)
                for code in _codes(values[~is_blank & np.isfinite(values)]):
                    is_blank |= (found := values == code)
                    notes.append(
                        f"{table.name}: took {code:.10g} for a blank in {found.sum():,} cell(s) "
                        f"of {name!r}."
                    )
        if is_blank.any() and is_text:
            changed[name] = cells.cat.set_categories(cells.cat.categories.union([""])).mask(
                is_blank, ""
            )
        elif is_blank.any():
            changed[name] = cells.mask(is_blank)
    return replace(table, cells=table.cells.assign(**changed)), notes


def _codes(values: np.ndarray) -> list[float]:
    """Return the runs of nines that the other `values` make implausible."""
    is_code = np.isin(values, _CODES)
    found, rest = np.unique(values[is_code]).tolist(), values[~is_code]
    low, high = (rest.min(), rest.max()) if len(rest) else (0, 0)
    reach = _FAR * (high - low) if len(rest) >= _ENOUGH else np.inf
    return [
        code
        for code in found
        if code < low - reach
        or code > max(high + reach, _FAR * high)
        or (code <= -999 and low >= code / _ENOUGH and (low >= 0 or high <= -code))
    ]
