"""`torch-spahm noaa`"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from rich.progress import Progress, TaskID
from typer import Option

from torch_spahm.cli._options import DateOrder, Decimal, Engine, Methods, Out, Repeats, Seed
from torch_spahm.cli._terminal import Column, print_files, print_scores, progress_bars, say
from torch_spahm.errors import InputError
from torch_spahm.experiments._study import prepare_folder

if TYPE_CHECKING:
    from pandas import DataFrame

    from torch_spahm.experiments.noaa import Settings

_PAPER_YEARS = "2015-2018"
_ACCURACY = [
    Column("num_inducing", "inducing\npoints", ".0f"),
    Column("rmse_self", "own\nstate"),
    Column("rmse_usa", "across\nthe USA"),
]
_UNCERTAINTY_AND_COST = [
    Column("nlpd_self", "NLPD\nown"),
    Column("nlpd_usa", "NLPD\nUSA"),
    Column("coverage_self", "95% cover\nown", ".1%"),
    Column("coverage_usa", "95% cover\nUSA", ".1%"),
    Column("rounds", "rounds", ".0f"),
    Column("bytes_per_client", "bytes sent\nper client", ",.0f"),
]


def noaa(
    data: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="A table, or a file, folder or .tar.gz of NOAA's. Repeatable."),
    ] = None,
    stations: Annotated[
        Path | None, Option(metavar="FILE", help="NOAA's isd-history.csv, for legacy .op files.")
    ] = None,
    download: Annotated[
        bool, Option("--download", help="Get the data from NOAA, about 100 MB a year.")
    ] = False,
    years: Annotated[
        str | None,
        Option(metavar="A-B,C", help=f"The years to use. --download gets {_PAPER_YEARS} if unset."),
    ] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="Where downloads are kept.")] = None,
    base_url: Annotated[
        str | None, Option(metavar="URL", help="A mirror that holds NOAA's YYYY.tar.gz files.")
    ] = None,
    date_order: DateOrder = None,
    decimal: Decimal = None,
    methods: Methods = None,
    rows: Annotated[str, Option(metavar="N|all", help="Training rows in each state.")] = "2000",
    lag: Annotated[
        bool, Option(help="Whether the previous day's temperature is a feature.")
    ] = True,
    max_inducing: Annotated[
        int, Option(min=1, metavar="N", help="The most fused points; the most informative stay.")
    ] = 300,
    refinement_rounds: Annotated[
        int | None,
        Option(min=0, metavar="N", help="The most rounds of refinement before the exact sums."),
    ] = None,
    split: Annotated[
        Literal["rows", "stations", "future"],
        Option(help="What to test on: any rows, unseen stations, or the last tenth of the days."),
    ] = "rows",
    min_rows: Annotated[
        int, Option(min=1, metavar="N", help="The fewest rows that a fine point stands for.")
    ] = 3,
    fine_points: Annotated[
        int, Option(min=1, metavar="N", help="The most points in the fine layer.")
    ] = 50_000,
    epsilon: Annotated[
        float,
        Option(min=1e-3, max=1e3, metavar="E", help="The privacy loss of the method private."),
    ] = 1.0,
    engine: Engine = "embedded",
    seed: Seed = 0,
    repeats: Repeats = 1,
    out: Out = Path("results/noaa"),
) -> None:
    """Fifty states fuse their GPs of daily temperature: the paper's Table 1, on NOAA's data.

    Default methods: persistence, linear, local-50, spahm, spahm-posterior, robust-bcm.
    Slower ones: spahm-exact, spahm-fine, spahm-personal, local-300, pooled, trees, neighbours,
    union-greedy, fedavg, exact-random, exact-kmeans, fine-clustered, fine-thinned, fine-random.
    Under differential privacy: private.
    With yesterday's changes at nearby stations: spahm-nearby, linear-nearby, trees-nearby.
    """
    if bool(data) == download:
        raise InputError("Give either --data PATH or --download. To use neither: torch-spahm demo")
    if not download and (cache or base_url):
        raise InputError("--cache and --base-url go with --download.")
    if download and (stations or date_order or decimal):
        raise InputError("--stations, --date-order and --decimal go with --data.")
    train_rows = _parse_rows(rows)
    wanted = _parse_years(years) if years is not None else None

    from torch_spahm.datasets import read_gsod
    from torch_spahm.experiments.noaa import noaa_settings

    settings = noaa_settings(
        methods,
        rows=train_rows,
        lag=lag,
        engine=engine,
        max_inducing=max_inducing,
        refinement_rounds=refinement_rounds,
        split=split,
        min_rows=min_rows,
        fine_points=fine_points,
        epsilon=epsilon,
    )
    prepare_folder(out)
    with progress_bars() as progress:
        paths = data or _download(wanted or _parse_years(_PAPER_YEARS), cache, base_url, progress)
        reading = progress.add_task("Reading the data", total=None)
        weather = read_gsod(
            paths,
            stations=stations,
            date_order=date_order,
            decimal=decimal,
            progress=lambda _: progress.advance(reading),
        )
    if wanted is not None:
        weather = _keep_years(weather, wanted)
    source = ", ".join(map(str, paths))
    run_and_report(weather, source, settings, seed=seed, repeats=repeats, out=out)


def run_and_report(
    weather: "DataFrame", source: str, settings: "Settings", *, seed: int, repeats: int, out: Path
) -> None:
    from torch_spahm.experiments.noaa import PAPER, describe, is_simulated, run_noaa

    say(describe(weather))
    with progress_bars() as progress:
        summary = run_noaa(
            weather, source, settings, seed=seed, repeats=repeats, out=out, progress=progress
        )
    label = ", simulated weather" if is_simulated(weather) else ""
    is_alike = settings.lag and settings.split == "rows" and not label
    comparable = is_alike and not PAPER.keys().isdisjoint(settings.methods)
    paper = {
        f"paper:\n{heading}": {method: f"{row[metric]:{form}}" for method, row in PAPER.items()}
        for metric, heading, form in _ACCURACY
    }
    print_scores(f"RMSE in °F{label}", summary, _ACCURACY, paper if comparable else None)
    if comparable:
        say("The paper used its own sample of GSOD, from 2015 on, so the test rows differ.")
    print_scores(f"Uncertainty and cost{label}", summary, _UNCERTAINTY_AND_COST)
    print_files(summary)


def _download(
    years: list[int], cache: Path | None, base_url: str | None, progress: Progress
) -> list[Path]:
    from torch_spahm.datasets._download import NOAA_ARCHIVE, download_gsod

    bars: dict[str, TaskID] = {}

    def show(name: str, received: int, size: int | None) -> None:
        if name not in bars:
            bars[name] = progress.add_task(f"Downloading {name}", total=size)
        progress.update(bars[name], completed=received)

    address = NOAA_ARCHIVE if base_url is None else base_url
    return download_gsod(years, cache=cache, base_url=address, progress=show)


def _keep_years(weather: "DataFrame", years: list[int]) -> "DataFrame":
    found = weather["date"].dt.year
    if absent := sorted(set(years) - set(found.unique())):
        raise InputError(
            f"--years asks for {absent[0]}, but the data has no row from that year. "
            f"It runs from {found.min()} to {found.max()}."
        )
    return weather[found.isin(years)]


def _parse_rows(text: str) -> int | None:
    if text.strip().lower() == "all":
        return None
    digits = re.sub(r"[,_ ](?=[0-9]{3})", "", text.strip())
    if not digits.isdecimal() or int(digits) < 10:
        raise InputError(f"Expected 'all' or a number of at least 10 for --rows, got {text!r}.")
    return int(digits)


def _parse_years(text: str) -> list[int]:
    years: list[int] = []
    for part in text.split(","):
        span = re.fullmatch(r"\s*([0-9]{4})(?:\s*[-–]\s*([0-9]{4}))?\s*", part)
        if span is None or (span[2] or span[1]) < span[1]:
            raise InputError(f"Expected --years such as 2015-2018 or 2019,2021, got {text!r}.")
        years += range(int(span[1]), int(span[2] or span[1]) + 1)
    return years
