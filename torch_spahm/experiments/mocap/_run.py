"""The study from end to end: segment by each method, score, and draw."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from rich.progress import Progress

from torch_spahm.datasets._mocap import CHANNELS
from torch_spahm.errors import InputError
from torch_spahm.experiments._study import Repetition, Summary, run_study
from torch_spahm.experiments.mocap._methods import METHODS, Settings, Trial
from torch_spahm.experiments.mocap._scores import hamming_distance, relabel, score
from torch_spahm.plots import Figure, plot_segmentations
from torch_spahm.plots._behaviours import plot_behaviours, plot_traces

PAPER_STATES = {"spahm": "14", "local": "9 + 13"}
"""The numbers of states in Yurochkin et al. (2019)."""


def describe(table: pd.DataFrame) -> str:
    return (
        f"Motion capture: {len(table):,} frames of {table['label'].nunique()} actions, in "
        f"{table['sequence'].nunique()} sequences by {table['subject'].nunique()} subjects"
    )


def run_mocap(
    table: pd.DataFrame,
    source: str,
    settings: Settings,
    *,
    seed: int,
    repeats: int,
    out: Path,
    progress: Progress,
) -> Summary:
    """Run the study on a table such as `read_mocap` returns. `source` says where that came from."""
    for subject, rows in table.groupby("subject"):
        if len(rows) - rows["sequence"].nunique() < 2:
            raise InputError(
                f"Subject {subject}: expected at least 2 frames beyond each sequence's first, "
                f"got {len(rows) - rows['sequence'].nunique()}."
            )
    recorded = {"data": source, "frames": len(table), **asdict(settings)}
    run_once = partial(
        _repetition, table.sort_values("sequence", kind="stable"), settings, progress
    )
    options = {"seed": seed, "repeats": repeats}
    return run_study("mocap", run_once, recorded, **options, out=out, progress=progress)


def _repetition(
    table: pd.DataFrame, settings: Settings, progress: Progress, seed: int
) -> Repetition:
    by_sequence = table.groupby("sequence")
    sequences = [rows[list(CHANNELS)].to_numpy() for _, rows in by_sequence]
    subjects = pd.factorize(by_sequence["subject"].first())[0].tolist()
    labels = pd.factorize(table["label"], sort=True)[0]
    monitor = partial(hamming_distance, labels=labels)
    trial = Trial(sequences, subjects, settings, seed, progress, monitor)
    scores, renamed, traces = {}, {}, {}
    for method in settings.methods:
        found = METHODS[method](trial)
        states = np.concatenate(found.paths)
        costs = {"num_states": found.num_states, "seconds": found.seconds}
        scores[method] = score(states, labels, table["subject"].to_numpy()) | costs
        renamed[method] = relabel(states, labels)
        if found.sampled:
            traces[method] = found.sampled.trace
            scores[method]["log_joint"] = traces[method]["log_joint"].max()
    details = {}
    if set(settings.methods) - {"joint", *traces}:
        details["local_states"] = [model.num_states for model in trial.local[0]]
    rows = {"labels": labels, **renamed}
    plots: dict[str, Callable[[], Figure]] = {
        "segmentations.png": partial(_draw, table, rows, seed)
    }
    if traces:
        shown = {name: rows[name] for name in ("labels", next(iter(traces)))}
        plots["traces.png"] = partial(plot_traces, traces, "Hamming distance")
        plots["behaviours.png"] = partial(
            plot_behaviours, shown, table["sequence"], _actions(table)
        )
    return Repetition(scores, details, plots)


def _draw(table: pd.DataFrame, rows: dict[str, np.ndarray], seed: int) -> Figure:
    paths = {
        f"Sequence {name}": {row: states[frames] for row, states in rows.items()}
        for name, frames in table.groupby("sequence").indices.items()
    }
    return plot_segmentations(paths, _actions(table), title=f"{describe(table)} (seed {seed})")


def _actions(table: pd.DataFrame) -> list[str]:
    return table.groupby("label")["action"].first().tolist()
