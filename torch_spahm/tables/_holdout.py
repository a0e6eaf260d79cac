"""Which of a site's rows are kept from training, to score the models on.

Rows, or people, are held out in fixed blocks of the policy's `min_rows`. So no two shares or seeds
give sets of rows that differ by fewer.
"""

import hashlib

import numpy as np

from torch_spahm.aggregation import Policy
from torch_spahm.datasets._names import require
from torch_spahm.datasets._table import Table, amounts
from torch_spahm.errors import InputError
from torch_spahm.tables._columns import label_key, labels
from torch_spahm.tables._settings import Settings
from torch_spahm.tables._times import days, looks_like_dates

_TURN = (5**0.5 - 1) / 2  # by which a seed shifts the lots, so that seeds' sets overlap least


def held_out(table: Table, settings: Settings, policy: Policy) -> np.ndarray:
    """Return a mask, (N,), of about `settings.holdout` of the rows."""
    count, turn = len(table.cells), settings.seed * _TURN
    if settings.time_column:
        lots, units, turn = *_latest_first(table, settings.time_column), 0
    elif group_column := settings.group_column or policy.group_column:
        groups = labels(table, require(group_column, table.cells.columns, table.name))
        # A group's lot depends on its name alone, so the sites hold out nearly the same ones.
        names, units = np.unique([*map(label_key, groups)], return_inverse=True)
        lots = np.array([_lot(name) for name in names])
        if len(names) == 1:  # the whole site is one group
            return (lots[units] + turn) % 1 < settings.holdout
    else:
        lots, units = (np.arange(count) + 0.5) / count, np.random.default_rng(0).permutation(count)
    sizes = np.bincount(units, minlength=len(lots)) if settings.time_column else np.ones(len(lots))
    blocks = _blocks(lots, sizes, policy.min_rows)
    if not blocks.any():
        return np.zeros(count, bool)
    middles = np.bincount(blocks, lots) / np.bincount(blocks)
    return (middles[blocks[units]] + turn) % 1 < settings.holdout


def _blocks(lots: np.ndarray, sizes: np.ndarray, least: int) -> np.ndarray:
    """Number runs of units, in the order of their lots, each of which has a size of `least`."""
    blocks, block, size = np.zeros(len(lots), np.int64), 0, 0
    for unit in lots.argsort():
        blocks[unit], size = block, size + sizes[unit]
        if size >= least:
            block, size = block + 1, 0
    return blocks.clip(max=max(block - 1, 0))


def _latest_first(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each time's lot, the share of the rows that are later, and each row's time."""
    column = require(name, table.cells.columns, table.name)
    times = (days if looks_like_dates(table, column) else amounts)(table, column)
    if unknown := np.isnan(times).sum():
        raise InputError(
            f"{table.name}: expected a date or a number in every row of {column!r}, to hold out "
            f"the latest, but {unknown:,} row(s) have none."
        )
    _, units, sizes = np.unique(-times, return_inverse=True, return_counts=True)
    return (sizes.cumsum() - sizes / 2) / len(times), units


def _lot(name: str) -> float:
    return int.from_bytes(hashlib.sha256(f"0 {name}".encode()).digest()[:6]) / 2**48
