"""A whole federation of tables on this machine, with its controls."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from rich.progress import Progress

from torch_spahm._arrays import as_tensors
from torch_spahm._rounds.policy import Policy, checked
from torch_spahm.datasets._table import Spelling
from torch_spahm.errors import InputError
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate
from torch_spahm.strategies._simulation import _progress_bars
from torch_spahm.tables._aggregator import MAX_INDUCING, TableAggregator
from torch_spahm.tables._client import TableClient
from torch_spahm.tables._controls import score_controls
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._fused import FusedTable
from torch_spahm.tables._records import from_json, unpack
from torch_spahm.tables._report import FINDINGS, Findings, Report, SiteScores
from torch_spahm.tables._site import Site
from torch_spahm.tables._sources import read_sites
from torch_spahm.tables._tasks import task_of


def fit(
    sites: Any,
    target: str | None = None,
    *,
    site_column: str | None = None,
    features: Iterable[str] | None = None,
    ignore: Iterable[str] = (),
    task: str | None = None,
    holdout: float = 0.2,
    time_column: str | None = None,
    group_column: str | None = None,
    max_inducing: int = MAX_INDUCING,
    fine: bool = False,
    seed: int = 0,
    engine: Literal["embedded", "ray"] = "embedded",
    date_order: str | None = None,
    decimal: str | None = None,
    policy: Policy | None = None,
    progress: bool | Progress = True,
) -> Report:
    """Federate the sites' tables through `SPAHMStrategy`, and score the result on held-out rows.

    Args:
        sites: Data frames or paths, one a site, in a list or by name; or one, with `site_column`.
        target: The column to predict. Without one, the rows are clustered.
        site_column: The column that names each row's site.
        features: The columns to learn from. By default all that are of use.
        ignore: Columns to leave out.
        task: ``"regression"`` or ``"classification"``. By default the target's values decide.
        holdout: The share of rows to keep from training, for the scores.
        time_column: Hold out each site's latest rows by this column, and not random ones.
        group_column: Hold out whole groups by this column, such as patients.
        max_inducing: The most inducing points in any GP.
        fine: Add the fine layer to a regression. It finds structure at short range, but each site
            sends averages of as few as three close rows, and the model keeps them.
        seed: For the held-out rows and all training.
        engine: As for `simulate`.
        date_order: ``"dmy"``, ``"mdy"`` or ``"ymd"``, for dates that leave it open.
        decimal: ``"."`` or ``","``, for numbers that leave it open.
        policy: Every site's. By default `Policy()`, as in a deployment.
        progress: Whether to show bars on a terminal, or a running rich `Progress` to add them to.

    Raises:
        InputError: Naming the site or the column, and the cause.
    """
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    aggregator = TableAggregator(
        target,
        features=features,
        ignore=[*ignore, *filter(None, [site_column])],
        task=task,
        holdout=holdout,
        time_column=time_column,
        group_column=group_column,
        max_inducing=max_inducing,
        fine=fine,
        seed=seed,
    )
    settings, notes = aggregator.settings, list[str]()
    with _progress_bars(progress) as bars, TemporaryDirectory() as folder:
        with _step("Reading", bars):
            tables = read_sites(sites, site_column, settings, Spelling(date_order, decimal), notes)
            everyone = [
                Site(name, table, settings, checked(policy)) for name, table in tables.items()
            ]
            members = _members(everyone, notes)
        files = {site: Path(folder, str(at)) for at, site in enumerate(everyone)}
        with _step(f"Federating {len(members)} sites", bars):
            records = {site: files[site].with_suffix(".txt") for site in members}
            clients = [
                TableClient(s, s.name, scores=files[s], policy=replace(s.policy, record=records[s]))
                for s in members
            ]
            result = _federate(aggregator, clients, engine, bars)
        arrays = as_tensors(result)
        encoding, findings = unpack(arrays, ENCODING, Encoding), unpack(arrays, FINDINGS, Findings)
        training, held_out = zip(*(site.rows(encoding) for site in everyone), strict=True)
        scores = [
            from_json(file.read_bytes(), SiteScores) if file.exists() else site.scores(arrays, None)
            for site, file in files.items()
        ]
        sent = {
            site.name: file.read_text("utf-8") for site, file in records.items() if file.exists()
        }
        controls = None
        if any(len(rows.x) for rows in held_out):
            with _step("Training on the pooled rows, to compare", bars):
                used = [rows for rows, s in zip(training, everyone, strict=True) if s in members]
                same = task_of(encoding, max_inducing, seed, fine)
                controls = score_controls(same, used, held_out)
    findings = Findings(notes + findings.notes, scores)
    return Report(FusedTable.from_arrays(result), findings, controls, sent)


def _members(everyone: Sequence[Site], notes: list[str]) -> list[Site]:
    members = [site for site in everyone if site.num_training]
    if idle := [site.name for site in everyone if site not in members]:
        notes.append(f"Left out of training, with no rows for it: {', '.join(idle)}.")
    if len(members) < 2:
        raise InputError(f"Expected two sites to train, got {len(members)}. {notes[-1]}")
    for site in members:
        _ = site.summaries  # a column that cannot be read is raised here, and not in a round
    return members


def _federate(
    aggregator: TableAggregator, clients: Sequence[TableClient], engine: Any, bars: Progress
) -> Any:
    count = len(clients)
    strategy = _Unanimous(
        fraction_evaluate=0,
        min_available_nodes=count,
        aggregator=aggregator,
        min_replies=count,
        max_retries=0,
        deliver=False,
    )
    app = client_app(lambda context, shared: clients[int(context.node_config["partition-id"])])
    return simulate(strategy, app, count, engine=engine, progress=bars).arrays


class _Unanimous(SPAHMStrategy):
    """Stops at a failed round, as a score from fewer sites than it claims would mislead."""

    def aggregate_train(self, server_round: int, replies: Any) -> Any:
        arrays, metrics = super().aggregate_train(server_round, replies)
        if arrays is None:
            raise InputError(self._server.failure)
        return arrays, metrics


@contextmanager
def _step(description: str, bars: Progress) -> Iterator[None]:
    task = bars.add_task(description, total=None)
    yield
    bars.remove_task(task)
