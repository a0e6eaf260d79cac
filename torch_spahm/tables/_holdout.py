"""Which of a site's rows are kept from training, to score the models on."""

import hashlib

import numpy as np

from torch_spahm.datasets._frames import amounts
from torch_spahm.datasets._names import require
from torch_spahm.datasets._table import Table
from torch_spahm.errors import InputError
from torch_spahm.tables._columns import days, label_key, labels, looks_like_dates
from torch_spahm.tables._settings import Settings


def held_out(table: Table, settings: Settings) -> np.ndarray:
    """Return a mask, (N,), of about `settings.holdout` of the rows."""
    count = len(table.cells)
    wanted = round(settings.holdout * count)
    if settings.group_column:
        groups = labels(table, require(settings.group_column, table.cells.columns, table.name))
        # A group's lot depends on its name alone, so all the sites hold out the same ones.
        lots = np.array([_lot(label_key(name), settings.seed) for name in groups.categories])
        return lots[groups.codes] < settings.holdout
    if not settings.time_column:
        return np.random.default_rng(settings.seed).permutation(count) < wanted
    column = require(settings.time_column, table.cells.columns, table.name)
    times = (days if looks_like_dates(table, column) else amounts)(table, column)
    if unknown := np.isnan(times).sum():
        raise InputError(
            f"{table.name}: expected a date or a number in every row of {column!r}, to hold out "
            f"the latest, but {unknown:,} row(s) have none."
        )
    return times > np.sort(times)[max(count - wanted - 1, 0) :][:1]  # equal times stay together


def _lot(name: str, seed: int) -> float:
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:6]) / 2**48
