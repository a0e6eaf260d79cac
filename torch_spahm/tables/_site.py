"""One site's table: its summary, its encoded rows, and its scores."""

from typing import NamedTuple

import numpy as np

from torch_spahm.aggregation import Arrays
from torch_spahm.datasets._names import require, resolve
from torch_spahm.datasets._table import Table, is_filled
from torch_spahm.errors import InputError
from torch_spahm.tables._columns import take
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._holdout import held_out
from torch_spahm.tables._records import unpack
from torch_spahm.tables._report import SiteScores
from torch_spahm.tables._settings import Settings
from torch_spahm.tables._summary import MIN_ROWS, Moments, Summary, summarize
from torch_spahm.tables._tasks import task_of


class Rows(NamedTuple):
    """Inputs, (N, D), and targets, (N,)."""

    x: np.ndarray
    y: np.ndarray


class Site:
    """One table, split as the settings say."""

    def __init__(self, name: str, table: Table, settings: Settings) -> None:
        self.name, self.settings, self.table, self._target = name, settings, table, None
        if settings.target is not None:
            self._target = require(settings.target, table.cells.columns, table.name)
            self.table = take(table, is_filled(table.cells[[self._target]])[:, 0])
        self.unlabelled = len(table.cells) - len(self.table.cells)
        self._is_held = held_out(self.table, settings)
        self.num_training = int((~self._is_held).sum())
        self._encoded: tuple[Encoding, Rows, Rows] | None = None

    def summary(self) -> Summary:
        if self.num_training < MIN_ROWS:
            raise InputError(
                f"{self.name}: expected at least {MIN_ROWS} training rows, got {self.num_training}."
            )
        table, settings = take(self.table, ~self._is_held), self.settings
        present = [name for name in table.cells.columns if name != self._target]
        unwanted = resolve([*settings.ignore, *filter(None, [settings.group_column])], present)
        names = [name for name in present if name not in unwanted.values()]
        if settings.features is not None:
            names = list(resolve(settings.features, present).values())
        target = None if self._target is None else summarize(table, self._target, is_target=True)
        columns = {name: summarize(table, name) for name in names}
        return Summary(self.name, self.num_training, self.unlabelled, columns, target)

    def rows(self, encoding: Encoding) -> tuple[Rows, Rows]:
        """Return the training rows and the held-out ones."""
        if self._encoded is None or self._encoded[0] != encoding:
            x, target = encoding.inputs(encoding.read(self.table)), encoding.target
            y = np.zeros(len(x)) if target is None else target.read(self.table, self._target)
            trains = ~self._is_held & ~np.isnan(y)
            # A class that no site trained on is still scored, as a miss.
            tests = self._is_held & (~np.isnan(y) | (encoding.task == "classification"))
            self._encoded = encoding, Rows(x[trains], y[trains]), Rows(x[tests], y[tests])
        return self._encoded[1:]

    def scores(self, result: Arrays, own_model: Arrays | None) -> SiteScores:
        """Score the fused model and, if it has one, this site's own."""
        encoding = unpack(result, ENCODING, Encoding)
        task = task_of(encoding, self.settings.max_inducing, self.settings.seed, self.settings.fine)
        training, held = self.rows(encoding)
        fused = local = np.full(len(held.x), np.nan)
        if len(held.x):
            fused = task.losses(task.fused.from_arrays(result), *held)
        if len(held.x) and own_model:
            local = task.losses(task.alone(own_model, *training), *held)
        rows = len(training.x) if own_model else 0
        return SiteScores(self.name, rows, *map(Moments.of, (local, fused, local - fused)))
