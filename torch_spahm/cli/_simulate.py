"""`torch-spahm simulate`"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from torch_spahm.cli._options import Out, Repeats, Seed
from torch_spahm.cli._terminal import (
    Column,
    _mean_and_sd,
    print_files,
    print_table,
    progress_bars,
    say,
)
from torch_spahm.errors import InputError
from torch_spahm.experiments._study import Summary

if TYPE_CHECKING:
    from torch_spahm.experiments.simulation import Point

_LEARNED = [
    Column("noise_sd", "σ"),
    Column("prior_sd", "σ0", ".2f"),
    Column("mean", "μ0", ".2f"),
    Column("extra_atoms", "atoms minus\ntrue count", ".1f"),
]


def simulate(
    noise: Annotated[
        float | None,
        Option(metavar="SD", min=0, max=1000, help="Fix the sd of local around global centroids."),
    ] = None,
    clients: Annotated[
        int | None, Option(metavar="N", min=1, max=1000, help="Fix the number of clients.")
    ] = None,
    seed: Seed = 0,
    repeats: Repeats = 1,
    out: Out = Path("results/simulate"),
) -> None:
    """Recover 50 centroids from clients' noisy copies: the paper's Figures 1 and 2.

    Sweeps the noise from 0.1 to 10 at 20 clients, and 10 to 100 clients at noise 1. Fixing one
    sweeps the other, and fixing both picks one point.
    """
    if noise is not None and math.isnan(noise):
        raise InputError("Expected a number for --noise, got nan.")

    from torch_spahm.experiments.simulation import run_simulation, sweeps
    from torch_spahm.experiments.simulation._trial import MEAN, PRIOR_VARIANCE

    chosen = sweeps(noise, clients)
    with progress_bars() as progress:
        summary = run_simulation(chosen, seed=seed, repeats=repeats, out=out, progress=progress)
    points = list(dict.fromkeys(point for sweep in chosen.values() for point in sweep))
    spread = f" (mean ± sd of {repeats} repetitions)" if repeats > 1 else ""
    distances = [(method, Column("hausdorff", method)) for method in summary.methods]
    _print_points(f"Hausdorff distance{spread}", summary, points, distances)
    title = f"Learned by spahm; in truth σ0 = {PRIOR_VARIANCE**0.5:.2f} and μ0 = {MEAN:g}"
    _print_points(title, summary, points, [("spahm", column) for column in _LEARNED])
    say()
    for point in points:
        distance = {name: row[point.key("hausdorff")] for name, row in summary.methods.items()}
        for rival in ("kmeans-pooled", "kmeans-matching"):
            if (excess := distance["spahm"] - distance[rival]) > 0:
                where = f"noise {point.noise:g} with {point.clients} clients"
                say(f"At {where}, spahm is above {rival} by {excess:.2g}.")
    print_files(summary)


def _print_points(
    title: str, summary: Summary, points: list["Point"], columns: list[tuple[str, Column]]
) -> None:
    rows = [
        [
            f"{point.noise:g}",
            point.clients,
            *(
                _mean_and_sd(
                    summary.methods[method], column._replace(metric=point.key(column.metric))
                )
                for method, column in columns
            ),
        ]
        for point in points
    ]
    print_table(title, ["noise", "clients", *(column.heading for _, column in columns)], rows)
