"""The study from end to end: split, fit each method, score it, and draw the map."""

import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from rich.progress import Progress

from torch_spahm import gp
from torch_spahm.experiments._study import Repetition, Summary, run_study, track
from torch_spahm.experiments.noaa._methods import Trial
from torch_spahm.experiments.noaa._scores import mean_over_states, score_states
from torch_spahm.experiments.noaa._settings import NEARBY_METHODS, Settings
from torch_spahm.experiments.noaa._task import PLACE, Task, make_task, split_task
from torch_spahm.plots import Figure, plot_fusion_map
from torch_spahm.plots._day import plot_day

PAPER = {
    "local-50": {"num_inducing": 50, "rmse_self": 5.509, "rmse_usa": 14.565},
    "local-300": {"num_inducing": 300, "rmse_self": 5.267, "rmse_usa": 15.848},
    "spahm": {"num_inducing": 289, "rmse_self": 5.860, "rmse_usa": 8.917},
}
"""The means in Table 1 of Yurochkin et al. (2019)."""

ByState = dict[str, dict[str, dict[str, float]]]
"""Method, then metric, then state."""


def is_simulated(weather: pd.DataFrame) -> bool:
    """Go by the station ids, which survive being saved to a file."""
    return any(station.startswith("SIM") for station in weather["station"].unique())


def describe(weather: pd.DataFrame) -> str:
    kind = "Simulated weather" if is_simulated(weather) else "Weather"
    first, last = weather["date"].min(), weather["date"].max()
    return (
        f"{kind}: {len(weather):,} rows from {weather['station'].nunique():,} stations in "
        f"{weather['state'].nunique()} states, {first:%Y-%m-%d} to {last:%Y-%m-%d}"
    )


def run_noaa(
    weather: pd.DataFrame,
    source: str,
    settings: Settings,
    *,
    seed: int,
    repeats: int,
    out: Path,
    progress: Progress,
) -> Summary:
    """Run the study on a table such as `read_gsod` returns. `source` says where that came from."""
    nearby = any(method in NEARBY_METHODS for method in settings.methods)
    task, title = make_task(weather, lag=settings.lag, nearby=nearby), describe(weather)
    recorded = {
        "data": source,
        "simulated": is_simulated(weather),
        "years": sorted(weather["date"].dt.year.unique()),
        "states": len(task.states),
        "usable_rows": len(task.rows),
        **asdict(settings),
        "rows": settings.rows or "all",
    }
    run_once = partial(_repetition, task, settings, title, progress)
    options = {"seed": seed, "repeats": repeats}
    return run_study("noaa", run_once, recorded, **options, out=out, progress=progress)


def _repetition(
    task: Task, settings: Settings, title: str, progress: Progress, seed: int
) -> Repetition:
    split = split_task(task, settings.rows, settings.test_rows, seed, settings.split)
    trial = Trial(split, settings, seed, progress)
    scores, seconds = {}, {}
    by_state: ByState = {}
    for method in track(settings.methods, "Methods", progress):
        step, started = progress.add_task(method, total=None), time.process_time()
        fitted = trial.fit(method)
        states = score_states(fitted.predictors, split)
        scores[method] = mean_over_states(states) | fitted.costs
        by_state[method] = {
            metric: {name: each[metric] for name, each in zip(split.states, states, strict=True)}
            for metric in ("rmse_self", "rmse_usa")
        }
        seconds[method] = round(time.process_time() - started, 2)
        progress.remove_task(step)
    details = {"cpu_seconds": seconds, "states": by_state}
    plots = {"map.png": partial(_draw, task, trial, by_state, title)}
    if any("fine" in framed.federations for framed in trial.framed.values()):
        plots["day.png"] = partial(_draw_day, task, trial, "Simulated" in title)
    return Repetition(scores, details, plots)


def _draw_day(task: Task, trial: Trial, is_made_up: bool) -> Figure:
    """Show the day on which the changes since the day before differ most across the country."""
    dates, change = task.rows.dates(), (task.rows.y - task.rows.previous).numpy()
    spreads = pd.Series(change).groupby(dates).std(ddof=0)
    date = spreads.index.to_numpy()[spreads.argmax()]
    rows = task.rows.take(np.flatnonzero(dates == date))
    shown = {"Readings": rows.y.numpy()}
    for name, method in (
        ("The shared model", "spahm-exact"),
        ("With the fine layer", "spahm-fine"),
    ):
        shown[name] = trial.fit(method).predictors[0](rows).mean.numpy()
    trained_on = np.count_nonzero(trial.pooled_rows.dates() == date)
    title = (
        f"{pd.Timestamp(str(round(date))):%Y-%m-%d}{', simulated' * is_made_up}: "
        f"{len(rows):,} stations, of which {trained_on:,} were trained on"
    )
    return plot_day(rows.x[:, PLACE].numpy(), rows.previous.numpy(), shown, title)


def _draw(task: Task, trial: Trial, by_state: ByState, title: str) -> Figure:
    """Set the local models beside the paper's fusion, or beside the nearest methods that ran."""
    local = fused = None
    trial = next((each for each in (trial, *trial.framed.values()) if each.federations), trial)
    if run := next(iter(trial.federations.values()), None):
        points = (gp.get_inducing_points(model)[:, PLACE] for model in trial.local_models)
        local = dict(zip(trial.split.states, points, strict=True))
        fused = run.arrays["atoms"][:, PLACE]
    alone = "local-50" if "local-50" in by_state else next(iter(by_state))
    together = next((name for name in by_state if name.startswith("spahm")), list(by_state)[-1])
    scopes = {"rmse_self": "at home", "rmse_usa": "across the USA"}
    errors = {
        f"{method}: each state's error {scope}": by_state[method][metric]
        for metric, scope in scopes.items()
        for method in (alone, together)
    }
    return plot_fusion_map(
        task.stations(), local_points=local, fused_points=fused, errors=errors, title=title
    )
