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
from torch_spahm.tables._agreement import listed
from torch_spahm.tables._client import TableClient
from torch_spahm.tables._controls import score_controls
from torch_spahm.tables._fused import FusedTable
from torch_spahm.tables._records import from_json, unpack
from torch_spahm.tables._report import Report
from torch_spahm.tables._scores import FINDINGS, Findings, SiteScores
from torch_spahm.tables._site import Site
from torch_spahm.tables._site_files import read_site_files
from torch_spahm.tables._sources import read_sites


def fit(
    sites: Any,
    target: str | None = None,
    *,
    site_column: str | None = None,
    features: Iterable[str] | None = None,
    ignore: Iterable[str] = (),
    categorical: Iterable[str] = (),
    missing: Iterable[str | float] = (),
    task: str | None = None,
    holdout: float = 0.2,
    time_column: str | None = None,
    group_column: str | None = None,
    max_inducing: int = MAX_INDUCING,
    seed: int = 0,
    engine: Literal["embedded", "ray"] = "embedded",
    date_order: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    policy: Policy | None = None,
    progress: bool | Progress = True,
) -> Report:
    """Federate the sites' tables through `SPAHMStrategy`, and score the result on held-out rows.

    A target's model is then fitted to those rows too.

    Args:
        sites: Data frames or paths, one a site, in a list or by name; or one, with `site_column`.
        target: The column to predict. Without one, the rows are clustered.
        site_column: The column that names each row's site.
        features: The columns to learn from. By default all that are of use.
        ignore: Columns to leave out.
        categorical: Columns whose numbers are codes.
        missing: What stands for a blank: values, or ``"COLUMN=VALUE"`` for one column.
        task: ``"regression"`` or ``"classification"``. By default the target's values decide.
        holdout: The share of rows to keep from training, for the scores.
        time_column: Hold out each site's latest rows by this column, and not random ones.
        group_column: Hold out whole groups by this column, such as patients.
        max_inducing: The most points of the shared GP's kernel.
        seed: For the held-out rows, the clusters and the controls.
        engine: As for `simulate`.
        date_order: ``"dmy"``, ``"mdy"`` or ``"ymd"``, for dates that leave it open.
        decimal: ``"."`` or ``","``, for numbers that leave it open.
        sheet: Of workbooks. By default the one with the target.
        policy: Every site's. By default `Policy()`, as in a deployment.
        progress: Whether to show bars on a terminal, or a running rich `Progress` to add them to.

    Raises:
        InputError: Naming the site or the column, and the cause.
    """
    aggregator = TableAggregator(
        target,
        site_column=site_column,
        features=features,
        ignore=ignore,
        categorical=categorical,
        missing=missing,
        task=task,
        holdout=holdout,
        time_column=time_column,
        group_column=group_column,
        max_inducing=max_inducing,
        seed=seed,
    )
    settings, notes = aggregator.settings, list[str]()
    with _progress_bars(progress) as bars, TemporaryDirectory() as folder:
        with _step("Reading", bars):
            spelling = Spelling(date_order, decimal, sheet)
            tables = read_sites(sites, site_column, settings, spelling, notes)
            everyone = [
                Site(name, table, settings, checked(policy)) for name, table in tables.items()
            ]
            members = _members(everyone, notes)
        files = {site: Path(folder, str(at)) for at, site in enumerate(everyone)}
        with _step(f"Federating {len(members)} sites", bars):
            records = {site: files[site].with_suffix(".txt") for site in members}
            policies = {site: replace(site.policy, record=records[site]) for site in members}
            clients = [
                TableClient(site, site.name, out=folder, scores=files[site], policy=policies[site])
                for site in members
            ]
            result = _federate(aggregator, clients, engine, bars)
        model, findings = (
            FusedTable.from_arrays(result),
            unpack(as_tensors(result), FINDINGS, Findings),
        )
        scores = [_scores(site, file, model) for site, file in files.items()]
        sent = {site.name: file.read_text("utf-8") for site, file in records.items()}
        personal = read_site_files(Path(folder), model.model)
        if any(site.held_out for site in scores):
            with _step("Training on the pooled rows, to compare", bars):
                controls = score_controls(everyone, model._encoding)
            for site, more in zip(scores, controls, strict=True):
                site.methods.update(more)
    return Report(model, Findings(notes + findings.notes, scores), personal, sent)


def _scores(site: Site, file: Path, model: FusedTable) -> SiteScores:
    """Read a site's scores, or work out those of one that had no part in the round of scores."""
    if file.exists():
        return from_json(file.read_bytes(), SiteScores)
    if model.target is None:
        return site.score_clusters(model._encoding, model.model, {})
    return site.score_layers(model._encoding, model.model)


def _members(everyone: Sequence[Site], notes: list[str]) -> list[Site]:
    members = [site for site in everyone if site.num_training]
    idle = [site for site in everyone if site not in members]
    if empty := [site.name for site in idle if site.table.cells.empty]:
        notes.append(f"Left out {listed(empty)}, with no row to learn from.")
    if held := [site.name for site in idle if site.name not in empty]:
        notes.append(f"Held out all of {listed(held)}, so the model takes each for a new site.")
    if len(members) < 2:
        raise InputError(f"Expected two sites to train, got {len(members)}. {notes[-1]}")
    for site in members:
        site.keeps_model = False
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
