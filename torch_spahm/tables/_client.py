"""A site's half. Its rows never leave it."""

from pathlib import Path
from typing import Any

from torch_spahm.aggregation import Arrays, Shared
from torch_spahm.datasets._frames import load_table
from torch_spahm.datasets._table import Spelling
from torch_spahm.errors import InputError
from torch_spahm.tables._aggregator import COLUMNS, SCORES
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._records import pack, unpack
from torch_spahm.tables._settings import SETTINGS, Settings
from torch_spahm.tables._site import Site
from torch_spahm.tables._summary import MIN_ROWS
from torch_spahm.tables._tasks import task_of


class TableClient:
    """Answers a `TableAggregator` for one site.

    Args:
        table: A data frame, or the path of a CSV, Parquet or Excel file.
        name: The site's name in the report. By default the file's.
        date_order: ``"dmy"``, ``"mdy"`` or ``"ymd"``, for dates that leave it open.
        decimal: ``"."`` or ``","``, for numbers that leave it open.
    """

    def __init__(
        self,
        table: Any,
        name: str | None = None,
        *,
        date_order: str | None = None,
        decimal: str | None = None,
    ) -> None:
        self._source, self._spelling = table, Spelling(date_order, decimal)
        self._name = name or (Path(table).name if isinstance(table, str | Path) else "site")
        self._site = table if isinstance(table, Site) else None

    def reply(self, stage: str, shared: Shared) -> Arrays:
        """Answer the server's request for `stage`."""
        if SETTINGS not in shared:
            raise InputError("Expected a request from a TableAggregator. Give the strategy one.")
        settings = unpack(shared, SETTINGS, Settings)
        if self._site is None or self._site.settings != settings:
            table = load_table(self._source, self._name, self._spelling, *settings.named)
            self._site = Site(self._name, table, settings)
        if stage == COLUMNS:
            return {COLUMNS: pack(self._site.summary())}
        encoding = unpack(shared, ENCODING, Encoding)
        task = task_of(encoding, settings.max_inducing, settings.seed, settings.fine)
        training, _ = self._site.rows(encoding)
        if len(training.x) < MIN_ROWS:
            raise InputError(
                f"{self._name}: expected at least {MIN_ROWS} rows with a usable target."
            )
        if not (model := _kept(shared.memory)):
            model = task.train(*training)
            shared.memory |= {f"model/{name}": value for name, value in model.items()}
        if stage == SCORES:
            return {SCORES: pack(self._site.scores(shared, model))}
        return task.client(model, *training).reply(stage, shared)


def _kept(memory: Arrays) -> Arrays:
    return {k.removeprefix("model/"): v for k, v in memory.items() if k.startswith("model/")}
