"""The fused model of tables, with its columns and their encoding."""

import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pandas as pd

from torch_spahm._rounds.result import require_result
from torch_spahm.aggregation import Arrays, Fused
from torch_spahm.datasets._frames import load_table
from torch_spahm.datasets._names import require, resolve
from torch_spahm.datasets._table import Spelling, Table
from torch_spahm.errors import InputError
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._records import pack, unpack
from torch_spahm.tables._tasks import task_of

_FAR = 4  # standard deviations from the mean in training


class FusedTable(Fused):
    """A model that takes tables as they are. Get one from `fit`, `from_arrays` or `load`.

    Attributes:
        task: ``"regression"``, ``"classification"`` or ``"clustering"``.
        target: The column that it predicts, or None.
        features: The columns that it reads.
        model: The `FusedGP` or `FusedMixture`, which works on the encoded columns.
    """

    _KIND = "fused-table"

    def __init__(self, encoding: Encoding, model: Fused) -> None:
        self._encoding, self.model, self.counts = encoding, model, model.counts
        self.task, self.features = encoding.task, encoding.names
        self.target = encoding.target.name if encoding.target else None

    def predict(
        self, table: Any, *, date_order: str | None = None, decimal: str | None = None
    ) -> pd.DataFrame:
        """Return a row for each row of a data frame or a file. A warning counts what was filled.

        Returns:
            ``prediction``, with ``lower`` and ``upper`` of its 95% interval, or each class's
            ``probability_CLASS``, or the cluster's ``probability``. Classes are text.
        """
        read = self._load(table, Spelling(date_order, decimal))
        index = table.index if isinstance(table, pd.DataFrame) else None
        return pd.DataFrame(self._predict(read), index=index)

    def _load(self, source: Any, spelling: Spelling, kept: Iterable[str] = ()) -> Table:
        categories = [column.name for column in self._encoding.features if column.levels]
        return load_table(source, "The table", spelling, self.features, (), [*categories, *kept])

    def _predict(self, table: Table) -> dict[str, np.ndarray]:
        own = resolve(self.features, table.cells.columns)
        for column in self._encoding.features:
            if column.name not in own and not column.is_optional:
                require(column.name, table.cells.columns.drop([*own.values()]), table.name)
        if table.cells.empty:
            raise InputError(f"{table.name}: expected rows to predict, got none.")
        values = self._encoding.read(table)
        lacks = zip(self.features, np.isnan(values).sum(0), strict=True)
        if counts := ", ".join(f"{count:,} of {name!r}" for name, count in lacks if count):
            message = f"{table.name}: took blank, unreadable or unknown cells as missing: {counts}."
            warnings.warn(message, stacklevel=3)
        if far := [
            column.name
            for column, own in zip(self._encoding.features, values.T, strict=True)
            if not column.levels and 2 * (abs(own) >= _FAR).sum() > np.isfinite(own).sum()
        ]:
            warnings.warn(
                f"{table.name}: most values of {', '.join(map(repr, far))} lie far from those in "
                "training, so the predictions are guesses. Check the units.",
                stacklevel=3,
            )
        return task_of(self._encoding).predict(self.model, self._encoding.inputs(values))

    @classmethod
    def _read(cls, arrays: Arrays) -> Self:  # type: ignore[override]
        require_result(arrays, {ENCODING, "atoms"}, "a TableAggregator")
        encoding = unpack(arrays, ENCODING, Encoding)
        return cls(encoding, task_of(encoding).fused.from_arrays(arrays))

    def _write(self) -> Arrays:
        return {**self.model.to_arrays(), ENCODING: pack(self._encoding)}

    def __repr__(self) -> str:
        return f"FusedTable({self.task}, {len(self.features)} features)"
