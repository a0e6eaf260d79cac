"""`torch-spahm fit` and `torch-spahm predict`"""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import quote

from rich.progress import Progress
from typer import Argument, Option

from torch_spahm._atomic import atomic_path
from torch_spahm.cli._csv import write_csv
from torch_spahm.cli._options import DateOrder, Decimal, Engine
from torch_spahm.cli._terminal import print_table, progress_bars, say
from torch_spahm.errors import InputError
from torch_spahm.experiments._study import RESULTS_FILE, Repetition, run_study

if TYPE_CHECKING:
    from torch_spahm.tables import Report

_MODEL, _PLOT, _RECORDS = "model.safetensors", "sites.png", "records"
_LEGEND = {
    "local": "local: each site alone",
    "pooled": "pooled: the same model on all the rows in one place",
    "trees": "linear, trees: a linear model and boosted trees on those rows",
}


def fit(
    files: Annotated[
        list[Path], Argument(help="CSV, Parquet or Excel: one a site, or one with --site-column.")
    ],
    target: Annotated[
        str | None,
        Option(metavar="COLUMN", help="What to predict. Without it, rows are clustered."),
    ] = None,
    site_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The column that names each row's site.")
    ] = None,
    features: Annotated[
        str | None, Option(metavar="A,B", help="The columns to learn from. By default all.")
    ] = None,
    ignore: Annotated[str | None, Option(metavar="A,B", help="Columns to leave out.")] = None,
    task: Annotated[
        Literal["regression", "classification"] | None,
        Option(case_sensitive=False, help="By default the target's values decide."),
    ] = None,
    holdout: Annotated[
        float,
        Option(min=0, max=0.9, metavar="SHARE", help="The rows kept from training, to score."),
    ] = 0.2,
    time_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Hold out each site's latest rows by this.")
    ] = None,
    group_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Hold out whole groups, such as patients.")
    ] = None,
    max_inducing: Annotated[
        int, Option(min=1, max=1000, metavar="N", help="The most inducing points in any GP.")
    ] = 100,
    fine: Annotated[
        bool,
        Option("--fine", help="Add the fine layer to a regression. Sites send averages of 3 rows."),
    ] = False,
    engine: Engine = "embedded",
    date_order: DateOrder = None,
    decimal: Decimal = None,
    seed: Annotated[
        int, Option(min=0, max=2**31 - 1, metavar="N", help="Seeds the split and the training.")
    ] = 0,
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder for the model, results.json and the plot.")
    ] = Path("results/fit"),
) -> None:
    """Fit one federated model to your sites' tables, and see whether federating helps."""
    _check_inputs(files, [out / name for name in (_MODEL, _PLOT, RESULTS_FILE)])
    options: dict[str, Any] = {
        "target": target,
        "site_column": site_column,
        "features": _names(features) or None,
        "ignore": _names(ignore),
        "task": task,
        "holdout": holdout,
        "time_column": time_column,
        "group_column": group_column,
        "max_inducing": max_inducing,
        "fine": fine,
        "engine": engine,
        "date_order": date_order,
        "decimal": decimal,
    }
    reports = []

    def run_once(seed: int) -> Repetition:
        from torch_spahm import tables

        reports.append(report := tables.fit(files, seed=seed, progress=progress, **options))
        report.model.save(out / _MODEL)
        for site, text in report.records.items():
            with atomic_path(out / _RECORDS / f"{quote(site, safe=' ')[:200]}.txt") as scratch:
                scratch.write_text(text, encoding="utf-8")
        details: dict[str, Any] = {"task": report.model.task, "features": report.model.features}
        details |= {"notes": report.notes, "verdict": report.verdict}
        return Repetition(
            {method: {report.metric: score} for method, score in report.scores.items()},
            {**details, "sites": report.sites.to_dict("index")},
            {_PLOT: report.plot} if report.scores else {},
        )

    with progress_bars() as progress:
        settings = {"files": files, **options}
        silent = Progress(disable=True)  # one repetition needs no bar
        summary = run_study(
            "fit", run_once, settings, seed=seed, repeats=1, out=out, progress=silent
        )
    _print_report(reports[0])
    say()
    say(f"Wrote {', '.join(map(str, [out / _MODEL, out / _RECORDS, *summary.files]))}")


def predict(
    model: Annotated[Path, Argument(help="The model.safetensors that fit wrote, or its folder.")],
    file: Annotated[Path, Argument(help="The rows to predict: CSV, Parquet or Excel.")],
    keep: Annotated[
        str | None, Option(metavar="A,B", help="Columns to copy beside the predictions.")
    ] = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    out: Annotated[Path, Option(metavar="CSV", help="The file to write.")] = Path(
        "predictions.csv"
    ),
) -> None:
    """Predict a table's rows with a model that fit saved."""
    model = model / _MODEL if model.is_dir() else model
    _check_inputs([model, file], [out])

    from torch_spahm.datasets._names import require
    from torch_spahm.datasets._table import Spelling
    from torch_spahm.tables import FusedTable
    from torch_spahm.tables._columns import labels

    fused, kept = FusedTable.load(model), _names(keep)
    with progress_bars() as progress:
        progress.add_task("Predicting", total=None)
        table = fused._load(file, Spelling(date_order, decimal), kept)
        copied = {
            name: labels(table, require(name, table.cells.columns, table.name)) for name in kept
        }
        found = fused._predict(table)
        columns = [*map(list, copied.values()), *(each.tolist() for each in found.values())]
        write_csv(out, [*copied, *found], zip(*columns, strict=True))
    say(f"Wrote {len(table.cells):,} prediction(s) to {out}")


def _names(listed: str | None) -> list[str]:
    """Split at commas. A name that holds one goes in quotation marks."""
    cells = next(csv.reader([" ".join((listed or "").splitlines())], skipinitialspace=True), [])
    return [name.strip() for name in cells if name.strip()]


def _check_inputs(files: Sequence[Path], outputs: Iterable[Path]) -> None:
    written = {path.resolve() for path in outputs}
    for path in files:
        if path.resolve(strict=True) in written:
            raise InputError(f"The results would overwrite {path}. Choose another --out.")


def _print_report(report: "Report") -> None:
    model, sites = report.model, report.sites
    goal = f"of {model.target}" if model.target else f"into {len(model.counts)} cluster(s)"
    say(f"{model.task.capitalize()} {goal}, from {', '.join(model.features)}.")
    for note in report.notes:
        say(note)
    if report.scores:
        methods = list(sites.columns[2:])
        # Four digits of the overall score, and as many decimals in every other cell.
        decimals = max(0, 3 - math.floor(math.log10(abs(report.scores["fused"]) or 1)))
        decimals = 3 if report.metric == "accuracy" else decimals
        overall = [*sites.iloc[:, :2].sum(), *(report.scores.get(m, math.nan) for m in methods)]
        rows = [
            [
                name,
                f"{used:,}",
                f"{held:,}",
                *(f"{s:,.{decimals}f}" * (not math.isnan(s)) for s in scores),
            ]
            for name, used, held, *scores in [*sites.itertuples(), ("all sites", *overall)]
        ]
        print_table(report.heading, ["site", "rows", "held out", *methods], rows)
        say("; ".join(text for method, text in _LEGEND.items() if method in methods) + ".")
    say()
    say(report.verdict)
