"""The fused model of tables, with its columns and their encoding."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from torch_spahm._rounds.result import require_result
from torch_spahm._storage import PathLike
from torch_spahm.aggregation import Arrays, Fused
from torch_spahm.datasets._frames import load_table
from torch_spahm.datasets._names import require, resolve
from torch_spahm.datasets._table import Spelling, Table
from torch_spahm.errors import InputError
from torch_spahm.gp import FusedGP
from torch_spahm.gp._layers.own import Effects, Personal, at_new_site
from torch_spahm.gp._layers.shared import SharedGP, built, tensors_of, under
from torch_spahm.mixtures import FusedMixture
from torch_spahm.tables import _clusters, _supervised
from torch_spahm.tables._blanks import with_blanks
from torch_spahm.tables._columns import label_key, labels
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._records import pack, unpack
from torch_spahm.tables._site_files import MODEL, read_site_files

KNOWN = "table/sites"
_FAR = 4  # standard deviations from the mean in training


@dataclass(frozen=True)
class Known:
    """The sites in a model, and those whose effects it has, in their order there."""

    sites: list[str] = field(default_factory=list)
    shown: list[str] = field(default_factory=list)


def write_effects(sites: Iterable[str], effects: Mapping[str, Effects]) -> Arrays:
    each = [tensors_of(own) for own in effects.values()]
    stacked = {f"sites/{k}": torch.stack([own[k] for own in each]) for k in (each or [{}])[0]}
    return {KNOWN: pack(Known([*sites], [*effects])), **stacked}


class FusedTable(Fused):
    """A model that takes tables as they are. Get one from `fit`, `from_arrays` or `load`.

    Attributes:
        task: ``"regression"``, ``"classification"`` or ``"clustering"``.
        target: The column that it predicts, or None.
        features: The columns that it reads.
        sites: The names of the sites that a regression or a classifier was fitted to.
        model: Of a clustering, the `FusedMixture` of the encoded columns.
    """

    _KIND = "fused-table"
    _VERSION = 2  # in 1, a target's model is a FusedGP that knows no sites

    def __init__(
        self,
        encoding: Encoding,
        model: Any,
        sites: Iterable[str] = (),
        effects: Mapping[str, Effects] | None = None,
    ) -> None:
        self._encoding, self.model, self.sites = encoding, model, list(sites)
        self.counts = model.counts if isinstance(model, Fused) else None
        self.task, self.features = encoding.task, encoding.names
        self.target = encoding.target.name if encoding.target else None
        self._effects, self._personal = dict(effects or {}), dict[str, Personal]()

    @classmethod
    def load(cls, path: PathLike, **options: Any) -> Self:
        """Read a model's file, or a folder that also has sites' own files under ``sites``."""
        path = Path(path).expanduser()
        fused = super().load(path / MODEL if path.is_dir() else path, **options)
        if path.is_dir() and isinstance(fused.model, SharedGP):
            fused._personal = read_site_files(path, fused.model)
        return fused

    def predict(
        self,
        table: Any,
        *,
        site: str | None = None,
        date_order: str | None = None,
        decimal: str | None = None,
        sheet: str | None = None,
    ) -> pd.DataFrame:
        """Return a row for each row of a data frame or a file. A warning counts what was filled.

        A row is predicted by its site's own layers if they were loaded, or else by that site's
        effects. A site that has neither gets the shared prediction, with a wider interval.

        Args:
            site: The site of all the rows. By default each row's is in the column of sites.

        Returns:
            ``prediction``, with ``lower`` and ``upper`` of its 95% interval, or each class's
            ``probability_CLASS``, or the cluster's ``probability``. Classes are text.
        """
        read = self._load(table, Spelling(date_order, decimal, sheet))
        index = table.index if isinstance(table, pd.DataFrame) else None
        return pd.DataFrame(self._predict(read, site), index=index)

    def _load(self, source: Any, spelling: Spelling, kept: Iterable[str] = ()) -> Table:
        categories = [column.name for column in self._encoding.features if column.levels]
        literal = [*kept, *filter(None, [self._encoding.site_column])]
        return load_table(source, "The table", spelling, self.features, categories, literal)

    def _predict(self, table: Table, site: str | None) -> dict[str, np.ndarray]:
        x, target = self._inputs(table), self._encoding.target
        if target is None:
            return _clusters.predict(self.model, x)
        if isinstance(self.model, FusedGP):
            found = _supervised.outputs_of_version_1(self.model, target, x)
            return _supervised.columns_of(found, target)
        owners, found = self._owners(table, site), np.empty((len(x), len(target.levels) or 3))
        layers: Mapping[Any, Effects | Personal] = self._effects | self._personal
        for at, name in enumerate(owners.categories):
            if (rows := owners.codes == at).any():
                own, inputs = layers.get(name), torch.from_numpy(x[rows])
                latent = own.predict(self.model, inputs) if own else at_new_site(self.model, inputs)
                found[rows] = _supervised.outputs(self.model.link, latent)
        return _supervised.columns_of(found, target)

    def _inputs(self, table: Table) -> np.ndarray:
        own = resolve(self.features, table.cells.columns)
        for column in self._encoding.features:
            if column.name not in own and not column.is_optional:
                require(column.name, table.cells.columns.drop([*own.values()]), table.name)
        if table.cells.empty:
            raise InputError(f"{table.name}: expected rows to predict, got none.")
        if self._encoding.missing is not None:
            table = with_blanks(table, own.values(), self._encoding.missing)[0]
        values = self._encoding.read(table)
        lacks = zip(self.features, np.isnan(values).sum(0), strict=True)
        if counts := ", ".join(f"{count:,} of {name!r}" for name, count in lacks if count):
            message = f"{table.name}: took blank, unreadable or unknown cells as missing: {counts}."
            warnings.warn(message, stacklevel=4)
        if far := [
            column.name
            for column, own in zip(self._encoding.features, values.T, strict=True)
            if not column.levels and 2 * (abs(own) >= _FAR).sum() > np.isfinite(own).sum()
        ]:
            warnings.warn(
                f"{table.name}: most values of {', '.join(map(repr, far))} lie far from those in "
                "training, so the predictions are guesses. Check the units.",
                stacklevel=4,
            )
        return self._encoding.inputs(values)

    def _owners(self, table: Table, site: str | None) -> "pd.Categorical[Any]":
        """Return each row's site, as the model spells it, or "" for one that it has not seen."""
        known, column = [*self.sites, *self._personal], self._encoding.site_column
        spelt = {label_key(name): name for name in known} | {name: name for name in known}
        present = resolve(filter(None, [column]), table.cells.columns)
        if site is None and not present:
            if len(self._personal) == 1:  # a site's own folder
                return pd.Categorical([*self._personal] * len(table.cells))
            warnings.warn(
                f"{table.name}: no site is named, so each row is predicted as at a new site. Name "
                "it with --site (site= in Python).",
                stacklevel=4,
            )
            return pd.Categorical([""] * len(table.cells))
        given = [str(site)] * len(table.cells)
        typed = pd.Categorical(given) if site is not None else labels(table, present[str(column)])
        found = {name: spelt.get(name) or spelt.get(label_key(name), "") for name in typed.unique()}
        if new := [name for name, own in found.items() if not own]:
            listed = ", ".join(map(repr, new[:5])) + ", ..." * (len(new) > 5)
            message = (
                f"{table.name}: the model has not seen {listed}, so takes each for a new site."
            )
            warnings.warn(message, stacklevel=4)
        return pd.Categorical([found[name] for name in typed])

    @classmethod
    def _read(cls, arrays: Arrays) -> Self:  # type: ignore[override]
        model = "shared/mean" if "shared/mean" in arrays else "atoms"
        require_result(arrays, {ENCODING, model}, "a TableAggregator")
        encoding = unpack(arrays, ENCODING, Encoding)
        if model == "atoms":
            return cls(encoding, (FusedGP if encoding.target else FusedMixture).from_arrays(arrays))
        known = unpack(arrays, KNOWN, Known) if KNOWN in arrays else Known()
        effects = {
            name: built(Effects, {k: v[at] for k, v in under("sites/", arrays).items()})
            for at, name in enumerate(known.shown)
        }
        return cls(encoding, SharedGP.read(arrays), known.sites, effects)

    def _write(self) -> Arrays:
        if isinstance(self.model, Fused):
            return {**self.model.to_arrays(), ENCODING: pack(self._encoding)}
        effects = write_effects(self.sites, self._effects)
        return {**self.model.write(), **effects, ENCODING: pack(self._encoding)}

    def _version(self) -> int:
        return 1 if isinstance(self.model, Fused) else self._VERSION

    def __repr__(self) -> str:
        return f"FusedTable({self.task}, {len(self.features)} features)"
