"""One site's table: its summaries, its encoded rows, its own model and its scores."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torch_spahm import aggregation
from torch_spahm._atomic import PathLike, atomic_path
from torch_spahm._column_moments import Moments
from torch_spahm._rounds.policy import number_people
from torch_spahm.aggregation import Arrays, Policy, Shared
from torch_spahm.datasets._names import require, resolve
from torch_spahm.datasets._table import Table, is_filled
from torch_spahm.errors import InputError
from torch_spahm.tables._columns import label_key, labels, take
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._holdout import held_out
from torch_spahm.tables._records import to_json, unpack
from torch_spahm.tables._report import SiteScores
from torch_spahm.tables._settings import Settings
from torch_spahm.tables._summary import MIN_ROWS, Own, summarize
from torch_spahm.tables._tasks import Task, task_of

_MODEL = "model/"


class Rows(NamedTuple):
    """Inputs, (N, D), and targets, (N,)."""

    x: np.ndarray
    y: np.ndarray


class Site:
    """One table, split as the settings say."""

    def __init__(
        self, name: str, table: Table, settings: Settings, policy: Policy | None = None
    ) -> None:
        self.policy = policy = policy or Policy()
        table = _offered(table, settings, policy)
        self.name, self.settings, self.table, self._target = name, settings, table, None
        if settings.target is not None:
            self._target = require(settings.target, table.cells.columns, table.name)
            self.table = take(table, is_filled(table.cells[[self._target]])[:, 0])
        self.unlabelled = len(table.cells) - len(self.table.cells)
        self._is_held = held_out(self.table, settings, policy)
        self.num_training = int((~self._is_held).sum())
        self._encoded: tuple[Encoding, Rows, Rows] | None = None
        self.scores_file: PathLike | None = None

    @cached_property
    def summaries(self) -> tuple[dict[str, Own], Own | None]:
        """Of the training rows: each input column's by name, and the target's."""
        if not self.num_training:
            raise InputError(f"{self.name}: expected training rows, got none.")
        people = self._people[~self._is_held]
        table, settings = take(self.table, ~self._is_held), self.settings
        present = [
            name for name in table.cells.columns if name not in (self._target, self._own_groups)
        ]
        unwanted = resolve([*settings.ignore, *filter(None, [settings.group_column])], present)
        names = [name for name in present if name not in unwanted.values()]
        if settings.features is not None:
            names = list(resolve(settings.features, present).values())
        target = None if self._target is None else summarize(table, self._target, people)
        return {name: summarize(table, name, people) for name in names}, target

    @property
    def _own_groups(self) -> str | None:
        name = self.policy.group_column
        return require(name, self.table.cells.columns, self.table.name) if name else None

    @cached_property
    def _people(self) -> np.ndarray:
        """Whose each row is, (N,). A server's column that only names the site does not say."""
        columns, name = self.table.cells.columns, self.settings.group_column
        own = self._own_groups or (name and require(name, columns, self.table.name))
        groups = [*map(label_key, labels(self.table, own))] if own else None
        is_one = groups is not None and len(set(groups)) == 1 and not self._own_groups
        return number_people(None if is_one else groups, len(self.table.cells))

    def rows(self, encoding: Encoding) -> tuple[Rows, Rows]:
        """Return the training rows and the held-out ones."""
        if self._encoded is None or self._encoded[0] != encoding:
            x, target = encoding.inputs(encoding.read(self.table)), encoding.target
            y = np.zeros(len(x)) if target is None else target.read(self.table, self._target)
            trains = ~self._is_held & ~np.isnan(y)
            # A class that no site trained on is still scored, as a miss.
            tests = self._is_held & (~np.isnan(y) | (encoding.task == "classification"))
            self._trains = trains
            self._encoded = encoding, Rows(x[trains], y[trains]), Rows(x[tests], y[tests])
        return self._encoded[1:]

    def model(self, shared: Shared) -> Arrays:
        """Return this site's own model, which it trains once and keeps. A tiny site has none."""
        if not any(name.startswith(_MODEL) for name in shared.memory):
            task, training, _ = self._task(shared)
            if not len(training.x):
                raise InputError(f"{self.name}: expected rows with a usable target, got none.")
            if len(training.x) < MIN_ROWS:
                return {}
            shared.memory |= {_MODEL + k: v for k, v in task.train(*training).items()}
        return {k.removeprefix(_MODEL): v for k, v in shared.memory.items() if k.startswith(_MODEL)}

    def client(self, shared: Shared) -> aggregation.Site:
        """Return the client that answers for this site's own model."""
        task, training, _ = self._task(shared)
        if not (model := self.model(shared)):  # it joins the sums, and shows nothing
            shared.policy = replace(shared.policy, min_rows=max(shared.policy.min_rows, MIN_ROWS))
        return task.client(model, *training, self._people[self._trains])

    def keep(self, scores: SiteScores) -> None:
        if self.scores_file is not None:
            with atomic_path(self.scores_file) as scratch:
                scratch.write_bytes(to_json(scores))

    def _task(self, shared: Arrays) -> tuple[Task, Rows, Rows]:
        encoding, settings = unpack(shared, ENCODING, Encoding), self.settings
        task = task_of(encoding, settings.max_inducing, settings.seed, settings.fine)
        return task, *self.rows(encoding)

    def scores(self, result: Arrays, own_model: Arrays | None) -> SiteScores:
        """Score the fused model and, if it has one, this site's own."""
        task, training, held = self._task(result)
        fused = local = np.full(len(held.x), np.nan)
        if len(held.x):
            fused = task.losses(task.fused.from_arrays(result), *held)
        if len(held.x) and own_model:
            local = task.losses(task.alone(own_model, *training), *held)
        return SiteScores(
            self.name, len(training.x), *map(Moments.of, (local, fused, local - fused))
        )


def _offered(table: Table, settings: Settings, policy: Policy) -> Table:
    """Drop the columns that the site does not offer, and refuse a request that names one."""
    present, own = table.cells.columns, [*filter(None, [policy.group_column])]
    named = [*(settings.features or ()), *filter(None, [settings.target, settings.time_column])]
    if resolve(own, named):
        raise policy._refusal(
            "group_column", "The server asked to learn from the column of people."
        )
    if policy.columns is None:
        return table
    kept = {*resolve([*policy.columns, *own], present).values()}
    for name in resolve([*named, *filter(None, [settings.group_column])], present).values():
        if name not in kept:
            raise policy._refusal("columns", f"The server asked for the column {name!r}.")
    return replace(table, cells=table.cells[[name for name in present if name in kept]])
