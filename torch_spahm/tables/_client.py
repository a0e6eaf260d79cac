"""A site's client. Its rows never leave it."""

import warnings
from pathlib import Path
from typing import Any

from torch_spahm import aggregation
from torch_spahm._rounds.stages import Stage
from torch_spahm._storage import PathLike
from torch_spahm.aggregation import Policy, Shared
from torch_spahm.datasets._table import Spelling
from torch_spahm.errors import InputError
from torch_spahm.tables._aggregator import SCORES, TableAggregator
from torch_spahm.tables._records import unpack
from torch_spahm.tables._settings import SETTINGS, Settings
from torch_spahm.tables._site import Site
from torch_spahm.tables._sources import open_table


class TableClient(aggregation.Site):
    """Answers a `TableAggregator` for one site.

    Args:
        table: A data frame, or the path of a CSV, Parquet or Excel file.
        name: The site's name in the report and the model. By default the file's.
        date_order: ``"dmy"``, ``"mdy"`` or ``"ymd"``, for dates that leave it open.
        decimal: ``"."`` or ``","``, for numbers that leave it open.
        sheet: Of a workbook. By default the one with the columns that are asked for.
        out: A folder for the shared model and this site's own layers, which hold its rows.
        scores: A JSON file for this site's own scores. The server sees only their total.
        policy: The site's rules, with the columns that it offers.
    """

    def __init__(
        self,
        table: Any,
        name: str | None = None,
        *,
        date_order: str | None = None,
        decimal: str | None = None,
        sheet: str | None = None,
        out: PathLike | None = None,
        scores: PathLike | None = None,
        policy: Policy | None = None,
    ) -> None:
        super().__init__([*TableAggregator("target")._program, SCORES], None, policy=policy)
        self._scores, self._out = scores, None if out is None else Path(out).expanduser()
        self._source, self._spelling = table, Spelling(date_order, decimal, sheet)
        self._name = name or (Path(table).name if isinstance(table, str | Path) else "site")
        self._site = table if isinstance(table, Site) else None

    def _count_rows(self, shared: Shared) -> int:
        return self._open(shared).num_training

    def _find(self, stage: str, shared: Shared) -> tuple[Stage, Any]:
        site = self._open(shared)
        if stage in self._stages:
            return self._stages[stage], site
        return site.client(shared)._find(stage, shared)

    def _open(self, shared: Shared) -> Site:
        if SETTINGS not in shared:
            raise InputError("Expected a request from a TableAggregator. Give the strategy one.")
        settings = unpack(shared, SETTINGS, Settings)
        if self._site is None or self._site.settings != settings:
            own, notes = [*filter(None, [shared.policy.group_column])], list[str]()
            table = open_table(self._source, self._name, self._spelling, settings, notes, own)
            for note in notes:
                warnings.warn(note, stacklevel=2)
            self._site = Site(self._name, table, settings, shared.policy)
        self._site.scores_file, self._site.out = self._scores, self._out
        return self._site
