"""`torch-spahm fit` and `torch-spahm predict`"""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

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

_MODEL, _PLOT, _INPUTS = "model.safetensors", "sites.png", "inputs.png"
_LEGEND = {
    "local": "local: each site alone",
    "fused": "fused: the shared model",
    "personal": "personal: that, with the site's own file",
    "pooled": "pooled: the shared model from all the rows in one place",
    "trees": "linear, trees: a line and boosted trees on those rows",
}
Sheet = Annotated[
    str | None, Option(metavar="NAME", help="A workbook's sheet. By default, by its columns.")
]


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
    categorical: Annotated[
        str | None, Option(metavar="A,B", help="Columns whose numbers are codes.")
    ] = None,
    missing: Annotated[
        str | None, Option(metavar="V,COLUMN=V", help="Values that stand for a blank.")
    ] = None,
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
        int, Option(min=1, max=1000, metavar="N", help="The most points of the kernel.")
    ] = 300,
    engine: Engine = "embedded",
    date_order: DateOrder = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    seed: Annotated[
        int, Option(min=0, max=2**31 - 1, metavar="N", help="Seeds the split and the training.")
    ] = 0,
    out: Annotated[
        Path, Option(metavar="DIR", help="The folder for the models, results.json and plots.")
    ] = Path("results/fit"),
) -> None:
    """Fit one federated model to your sites' tables, and see whether federating helps."""
    files, out = [file.expanduser() for file in files], out.expanduser()
    _check_inputs(files, [out / name for name in (_MODEL, _PLOT, _INPUTS, RESULTS_FILE)])
    options: dict[str, Any] = {
        "target": target,
        "site_column": site_column,
        "features": _names(features) or None,
        "ignore": _names(ignore),
        "categorical": _names(categorical),
        "missing": _names(missing),
        "task": task,
        "holdout": holdout,
        "time_column": time_column,
        "group_column": group_column,
        "max_inducing": max_inducing,
        "engine": engine,
        "date_order": date_order,
        "decimal": decimal,
        "sheet": sheet,
    }
    reports = []

    def run_once(seed: int) -> Repetition:
        from torch_spahm import tables
        from torch_spahm.tables._site_files import file_name

        reports.append(report := tables.fit(files, seed=seed, progress=progress, **options))
        report.save(out)
        for site, text in report.records.items():
            with atomic_path(out / "records" / file_name(site, ".txt")) as scratch:
                scratch.write_text(text, encoding="utf-8")
        details: dict[str, Any] = {"task": report.model.task, "features": report.model.features}
        details |= {"notes": report.notes, "verdict": report.verdict}
        details |= {"sites": report.sites.to_dict("index")}
        details |= {"inputs": report.inputs.to_dict("records")}
        plots = {_PLOT: report.plot} if report.scores else {}
        plots |= {_INPUTS: report.plot_inputs} if target else {}
        methods: Any = {
            str(name): own.dropna().to_dict() for name, own in report.metrics.iterrows()
        }
        return Repetition(methods, details, plots)

    with progress_bars() as progress:
        settings = {"files": files, **options}
        silent = Progress(disable=True)  # one repetition needs no bar
        summary = run_study(
            "fit", run_once, settings, seed=seed, repeats=1, out=out, progress=silent
        )
    _print_report(reports[0])
    say()
    written = [out / _MODEL, *[out / "sites"] * bool(target), out / "records", *summary.files]
    say(f"Wrote {', '.join(map(str, written))}")


def predict(
    model: Annotated[Path, Argument(help="The folder that fit wrote, or its model's file.")],
    file: Annotated[Path, Argument(help="The rows to predict: CSV, Parquet or Excel.")],
    site: Annotated[
        str | None, Option(metavar="NAME", help="The rows' site, if no column names it.")
    ] = None,
    keep: Annotated[
        str | None, Option(metavar="A,B", help="Columns to copy beside the predictions.")
    ] = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    out: Annotated[Path, Option(metavar="CSV", help="The file to write.")] = Path(
        "predictions.csv"
    ),
) -> None:
    """Predict a table's rows with a model that fit saved."""
    model, file, out = (path.expanduser() for path in (model, file, out))
    _check_inputs([model / _MODEL if model.is_dir() else model, file], [out])

    from torch_spahm.datasets._names import require
    from torch_spahm.datasets._table import Spelling
    from torch_spahm.tables import FusedTable
    from torch_spahm.tables._columns import labels

    fused, kept = FusedTable.load(model), _names(keep)
    with progress_bars() as progress:
        progress.add_task("Predicting", total=None)
        table = fused._load(file, Spelling(date_order, decimal, sheet), kept)
        copied = {
            name: labels(table, require(name, table.cells.columns, table.name)) for name in kept
        }
        found = fused._predict(table, site)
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
    model = report.model
    goal = f"of {model.target}" if model.target else f"into {len(model.counts)} cluster(s)"
    say(f"{model.task.capitalize()} {goal}, from {', '.join(model.features)}.")
    for note in report.notes:
        say(note)
    for title, cells in report._tables():
        print_table(title, [*cells.columns], cells.to_numpy().tolist())
    if report.scores:
        say("; ".join(text for method, text in _LEGEND.items() if method in report.scores) + ".")
    say()
    say(report.verdict)
