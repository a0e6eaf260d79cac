"""Sums and edits of tables. Throughout, the row -1 stands for zeros: an empty block, or no atom."""

import numpy as np
import torch
from torch import Tensor

from torch_spahm._compiled import compiled
from torch_spahm.search.arrays import Array, Flags, Floats, Indices, arange, full, twin


def sum_rows(table: Array, labels: Array, count: int) -> Array:
    """Sum the rows of a table, (N, S), by their labels, (N,), into (count, S)."""
    totals = full((count, table.shape[1]), 0, table)
    add_rows(totals, labels, table, arange(len(labels), labels), 1.0)
    return totals


def rows_or_zeros(table: Array, rows: Array) -> Array:
    """Return these rows, (n,), of a table, (N, S)."""
    found = table[rows]
    found *= (rows >= 0)[:, None]
    return found


@compiled()
def _add_rows(totals: Floats, labels: Indices, table: Floats, rows: Indices, sign: float) -> None:
    for index in range(len(rows)):
        if rows[index] >= 0:
            label, row = np.uintp(labels[index]), np.uintp(rows[index])
            for column in range(table.shape[1]):
                totals[label, column] += sign * table[row, column]


@twin(_add_rows)
def add_rows(totals: Tensor, labels: Tensor, table: Tensor, rows: Tensor, sign: float) -> None:
    """Add ``sign * table[rows]`` to ``totals[labels]`` in place, in an order that is fixed."""
    totals.index_put_((labels,), rows_or_zeros(table, rows).mul_(sign), accumulate=True)


def _replace_rows(table: np.ndarray, rows: Indices, new: np.ndarray, flags: Flags) -> np.ndarray:
    table, chosen = table.copy(), flags.nonzero()[0]
    table[rows[chosen]] = new.take(chosen, axis=0)
    return table


@twin(_replace_rows)
def replace_rows(table: Tensor, rows: Tensor, new: Tensor, flags: Tensor) -> Tensor:
    """Copy a table, (N, ...), with the flagged of these rows, (K,), set to their `new` values."""
    padded = torch.cat([table, table[:1]])  # the last row takes what is not flagged
    padded[rows.where(flags, len(table))] = new
    return padded[:-1]
