"""Rows of totals, which are known by their arithmetic, whatever their label."""

import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from torch_spahm.datasets._table import Table, amounts, is_filled
from torch_spahm.errors import InputError

_ONLY_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.I)
_TOTAL = re.compile(r"total|\bsum\b", re.I)
_LAST_ROWS = 6  # a total may have footnotes under it
_ROUNDING = 2e-3
_CONVINCING = 10  # terms, with which one column that adds up is no accident


def without_totals(table: Table) -> Table:
    """Drop, with a warning, the subtotals, and a total at either end with any footnotes."""
    cells, count = table.cells, len(table.cells)
    if count < 2 or cells.empty:
        return table
    columns, is_labelled = [np.full(count, np.nan)], np.zeros(count, bool)
    for name in cells:
        with suppress(InputError):  # an ambiguous column is refused if it is used
            columns.append(amounts(table, str(name)))
    values, is_data, start = np.column_stack(columns), np.ones(count, bool), 0
    for _, column in cells.select_dtypes("category").items():
        marked = column.reset_index(drop=True)
        marked = marked[marked.isin([*filter(_TOTAL.search, column.cat.categories)])]
        for own in marked.groupby(marked, observed=True).groups.values():
            is_labelled[own] |= len(own) == 1 or _are_subtotals(values, own[:_CONVINCING])
    labelled = np.flatnonzero(is_labelled & (3 * is_labelled.sum() <= count))
    last = range(max(count - _LAST_ROWS, 1), count)
    for row in sorted({*labelled[-1000:], *last}):
        terms = values[start:row], values[:row][is_data[:row]] if row in last else values[:0]
        label = str(cells.iloc[row, 0])
        is_named = row == count - 1 and _ONLY_TOTAL.fullmatch(label) and is_labelled.sum() == 1
        if is_named or any(_adds_up(values[row], own, is_labelled[row]) for own in terms):
            is_data[row], start = False, row + 1
    is_data[0] = not _adds_up(values[0], values[1:][is_data[1:]], is_labelled[0])
    if is_data.all():
        return table
    label = str(cells.iloc[np.flatnonzero(~is_data)[-1], 0])
    message = f"{table.name}: dropped {(~is_data).sum()} row(s) of totals, the last {label!r}."
    warnings.warn(message, stacklevel=2)
    if start in last:
        is_data[start:] &= is_filled(cells.iloc[start:]).sum(1) > 1
    return replace(table, cells=cells[is_data])


def _are_subtotals(values: np.ndarray, rows: Iterable[int]) -> bool:
    """Whether most rows of one label sum those between them, unlike a category's "Total knee"."""
    found = [_adds_up(values[b], values[a + 1 : b], True) for a, b in pairwise([-1, *rows])]
    return 2 * sum(found) > len(found)


def _adds_up(row: np.ndarray, terms: np.ndarray, is_labelled: bool) -> bool:
    """Whether `row`, (F,), is the total of `terms`, (N, F). Its other cells may be means."""
    if (
        not is_labelled
        and not (np.abs(row) > 1.5 * np.abs(np.nan_to_num(terms[-99:]))).all(0).any()
    ):
        return False  # nothing stands out even from the last few
    terms = np.nan_to_num(terms)
    counts, is_sum = (terms != 0).sum(0), np.isclose(row, terms.sum(0), _ROUNDING, 0) & (row != 0)
    if is_labelled:  # one cell may equal one other by chance
        is_copy = is_sum.any() and (is_sum == (np.nan_to_num(row) != 0)).all()
        return bool(is_copy or (is_sum & (counts > 1)).any())
    stands_out = is_sum & (np.abs(row) > 1.5 * np.abs(terms).max(0, initial=0))
    is_everywhere = (stands_out & (counts > 2)).sum() >= max(np.isfinite(row).sum(), 2)
    return bool(is_everywhere or (stands_out & (counts >= _CONVINCING)).any())
