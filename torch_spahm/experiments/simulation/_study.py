"""The sweeps over noise and clients, their record and their figures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from rich.progress import Progress

from torch_spahm._atomic import atomic_path
from torch_spahm.experiments._study import Repetition, Scores, Summary, run_study, track
from torch_spahm.experiments.simulation import _trial
from torch_spahm.plots import Figure
from torch_spahm.plots._sweep import plot_sweep

_NOISES = (0.1, 1.0, 2.0, 4.0, 6.0, 8.0, 10.0)
_CLIENTS = (10, 20, 40, 70, 100)


class Point(NamedTuple):
    noise: float
    clients: int

    def key(self, metric: str) -> str:
        """Name a metric at this point. Its plain name is the average over all points."""
        return f"{metric}@noise={self.noise:g},clients={self.clients}"


Sweeps = Mapping[str, Sequence[Point]]
"""Each figure's points, by the field of `Point` that varies along it."""


def sweeps(noise: float | None, clients: int | None) -> Sweeps:
    """Sweep whichever is None. If both are, these are the paper's two figures."""
    if noise is not None and clients is not None:
        return {"noise": [Point(noise, clients)]}
    chosen = {}
    if noise is None:
        chosen["noise"] = [Point(each, clients or 20) for each in _NOISES]
    if clients is None:
        chosen["clients"] = [Point(1.0 if noise is None else noise, each) for each in _CLIENTS]
    return chosen


def run_simulation(
    chosen: Sweeps, *, seed: int, repeats: int, out: Path, progress: Progress
) -> Summary:
    """Score every point `repeats` times, and write results.json and a figure for each sweep."""
    points = list(dict.fromkeys(point for sweep in chosen.values() for point in sweep))
    runs: list[dict[Point, Scores]] = []

    def run_once(own_seed: int) -> Repetition:
        found = {
            point: _trial.score_methods(_trial.Federation.draw(*point, own_seed), own_seed)
            for point in track(points, f"Federations of seed {own_seed}", progress)
        }
        runs.append(found)
        return Repetition(_flattened(found))

    settings = {
        "points": [point._asdict() for point in points],
        "centroids": _trial.NUM_CENTROIDS,
        "dimensions": _trial.WIDTH,
        "mean": _trial.MEAN,
        "prior_variance": _trial.PRIOR_VARIANCE,
        "points_per_client": _trial.POINTS_PER_CLIENT,
        "point_sd": _trial.POINT_SD,
    }
    summary = run_study(
        "simulate", run_once, settings, seed=seed, repeats=repeats, out=out, progress=progress
    )
    figures = [out / f"simulation-{swept}.png" for swept in chosen]
    for path, (swept, sweep) in zip(figures, chosen.items(), strict=True):
        with atomic_path(path) as scratch:
            _figure(swept, sweep, runs).savefig(scratch)
    return replace(summary, files=[*summary.files, *figures])


def _flattened(found: Mapping[Point, Scores]) -> Scores:
    flat: Scores = {}
    for method, metrics in next(iter(found.values())).items():
        flat[method] = {m: fmean(scores[method][m] for scores in found.values()) for m in metrics}
        for point, scores in found.items():
            flat[method] |= {point.key(metric): scores[method][metric] for metric in metrics}
    return flat


def _figure(swept: str, sweep: Sequence[Point], runs: Sequence[Mapping[Point, Scores]]) -> Figure:
    first, by_noise = sweep[0], swept == "noise"
    fixed = f"{first.clients} clients" if by_noise else f"Noise σ = {first.noise:g}"
    repeated = f", mean and standard error of {len(runs)} repetitions" if len(runs) > 1 else ""
    return plot_sweep(
        [getattr(point, swept) for point in sweep],
        {
            method: [[run[point][method]["hausdorff"] for point in sweep] for run in runs]
            for method in runs[0][first]
        },
        xlabel="noise σ" if by_noise else "clients J",
        ylabel="Hausdorff distance",
        title=fixed + repeated,
    )
