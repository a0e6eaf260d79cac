"""One site's table: its summaries, its encoded rows, its own models and its scores."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from torch_spahm import aggregation
from torch_spahm._atomic import PathLike, atomic_path
from torch_spahm._column_moments import Moments
from torch_spahm._rounds.policy import number_people
from torch_spahm.aggregation import Arrays, Policy, Shared
from torch_spahm.datasets._names import require, resolve
from torch_spahm.datasets._table import Table, is_filled
from torch_spahm.errors import InputError
from torch_spahm.gp._layers import shared as layered
from torch_spahm.gp._layers.own import Effects, Personal, alone, at_new_site, drift_of
from torch_spahm.gp._layers.shared import SharedGP
from torch_spahm.mixtures import FusedMixture
from torch_spahm.tables import _clusters
from torch_spahm.tables._columns import label_key, labels, take
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._holdout import held_out
from torch_spahm.tables._metrics import Score, losses_of, score
from torch_spahm.tables._records import to_json, unpack
from torch_spahm.tables._scores import SiteScores
from torch_spahm.tables._settings import Settings
from torch_spahm.tables._summary import MIN_ROWS, Own, summarize
from torch_spahm.tables._supervised import begin, outputs, shuffled

_MODEL = "model/"


class Rows(NamedTuple):
    """Inputs, (N, D), and targets, (N,)."""

    x: np.ndarray
    y: np.ndarray


class Site:
    """One table, split as the settings say.

    Attributes:
        out: The folder for its own layers, and for the shared model too if it `keeps_model`.
        drift: What `score_layers` found that intervals for later rows lack, as a variance.
    """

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
        self.out: Path | None = None
        self.keeps_model = True
        self.drift = torch.zeros(())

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
        others = filter(None, [settings.group_column, settings.site_column])
        unwanted = resolve([*settings.ignore, *others], present)
        names = [name for name in present if name not in unwanted.values()]
        if settings.features is not None:
            names = list(resolve(settings.features, present).values())
        kinds = dict.fromkeys(resolve(settings.categorical, names).values(), "category")
        target = None if self._target is None else summarize(table, self._target, people, "target")
        return {name: summarize(table, name, people, kinds.get(name)) for name in names}, target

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
            self._trains, self._tests, self._is_usable = trains, tests, ~np.isnan(y)
            self._encoded = encoding, Rows(x[trains], y[trains]), Rows(x[tests], y[tests])
        return self._encoded[1:]

    def examples(self, encoding: Encoding) -> tuple[layered.Rows, layered.Rows]:
        """Return those of `rows` that have a target, in the order in which they are learned."""
        training, held = self.rows(encoding)
        sizes = np.bincount(self._people[self._trains])
        repeats = sizes[sizes > 1]  # the sums within groups must rest on enough of them
        is_tied = len(repeats) >= self.policy.min_rows and 2 * repeats.sum() > sizes.sum()
        if not is_tied or self.settings.time_column:
            return shuffled(*training, None), shuffled(*held, None)
        return shuffled(*training, self._people[self._trains]), shuffled(
            *held, self._people[self._tests]
        )

    def shown_effects(self, model: SharedGP, rows: layered.Rows, with_held: bool) -> Effects | None:
        """Fit as many of its few effects as the policy lets it show."""
        used = self._is_usable if with_held else self._trains
        people = len(np.unique(self._people[used]))
        room = self.policy._most_parameters(people)
        if people < self.policy.min_rows or room < 1:
            return None
        return Effects.fit(model, rows, "few" if room >= 2 + model.link.has_noise else "level")

    def score_layers(self, encoding: Encoding, model: SharedGP) -> SiteScores:
        """Score the layers that the training rows give, alone and federated."""
        rows, (x, y) = self.examples(encoding)[0], self.rows(encoding)[1]
        if not len(x):
            return SiteScores(self.name, len(rows.x))
        inputs, effects = torch.from_numpy(x), self.shown_effects(model, rows, False)
        shown = effects if encoding.names_differ else None
        fused = outputs(model.link, (shown.predict if shown else at_new_site)(model, inputs))
        found, gain = {"fused": fused, "personal": fused}, Moments()
        if len(rows.x):
            latent = Personal.fit(model, rows).predict(model, inputs)
            found["personal"] = outputs(model.link, latent)
            if self.settings.time_column and model.link.has_noise:
                self.drift = drift_of(model.link, latent, torch.from_numpy(y))
            own, layers = alone(begin(encoding, self.settings, len(rows.x)), rows)
            found["local"] = outputs(own.link, layers.predict(own, inputs))
            before, after = (losses_of(found[name], y, encoding) for name in ("local", "personal"))
            gain = _clustered(before - after, self._people[self._tests])
        methods = {name: score(each, y, encoding) for name, each in found.items()}
        return SiteScores(self.name, len(rows.x), methods, gain)

    def clusters(self, shared: Shared) -> Arrays:
        """Return this site's own clusters, which it finds once and keeps. A tiny site has none."""
        x = self.rows(unpack(shared, ENCODING, Encoding))[0].x
        if len(x) >= MIN_ROWS and not any(name.startswith(_MODEL) for name in shared.memory):
            found = _clusters.train(x, self.settings.seed)
            shared.memory |= {_MODEL + name: value for name, value in found.items()}
        return layered.under(_MODEL, shared.memory)

    def client(self, shared: Shared) -> aggregation.Site:
        """Return the client that answers for this site's own clusters."""
        x = self.rows(unpack(shared, ENCODING, Encoding))[0].x
        if not (model := self.clusters(shared)):  # it joins the sums, and shows nothing
            shared.policy = replace(shared.policy, min_rows=max(shared.policy.min_rows, MIN_ROWS))
        return _clusters.client(model, x, self.settings.seed, self._people[self._trains])

    def score_clusters(self, encoding: Encoding, fused: FusedMixture, own: Arrays) -> SiteScores:
        (training, _), (x, _) = self.rows(encoding)
        losses = {"fused": _clusters.losses(fused, x)}
        if len(x) and own:
            local = _clusters.alone(own, training, self.settings.seed)
            losses["local"] = _clusters.losses(local, x)
        gain = _clustered(losses.get("local", np.nan) - losses["fused"], self._people[self._tests])
        methods = {name: Score(Moments.of(each)) for name, each in losses.items()}
        return SiteScores(self.name, len(training), methods, gain)

    def keep(self, scores: SiteScores) -> None:
        if self.scores_file is not None:
            with atomic_path(self.scores_file) as scratch:
                scratch.write_bytes(to_json(scores))


def _clustered(gains: np.ndarray, people: np.ndarray) -> Moments:
    """Give the rows' gains the variance that makes their mean's right, if a person's are alike."""
    own, groups = Moments.of(gains), np.unique(people, return_inverse=True)[1]
    sums = np.bincount(groups, gains - own.mean)
    spread = (
        sums @ sums / max(len(sums) - 1, 1) * len(sums) * (own.count - 1) / max(own.count, 1) ** 2
    )
    return replace(own, variance=max(own.variance, float(spread)))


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
