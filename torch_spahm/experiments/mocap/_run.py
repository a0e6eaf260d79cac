"""The study from end to end: segment by each method, score, and draw."""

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
from torch_spahm.experiments.mocap._scores import relabel, score
from torch_spahm.plots import Figure, plot_segmentations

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
    trial = Trial(sequences, subjects, settings, seed, progress)
    labels = pd.factorize(table["label"], sort=True)[0]
    scores, renamed = {}, {}
    for method in settings.methods:
        found = METHODS[method](trial)
        states = np.concatenate(found.paths)
        costs = {"num_states": found.num_states, "seconds": found.seconds}
        scores[method] = score(states, labels, table["subject"].to_numpy()) | costs
        renamed[method] = relabel(states, labels)
    details = {}
    if set(settings.methods) != {"joint"}:
        details["local_states"] = [model.num_states for model in trial.local[0]]
    draw = partial(_draw, table, {"labels": labels, **renamed}, seed)
    return Repetition(scores, details, {"segmentations.png": draw})


def _draw(table: pd.DataFrame, rows: dict[str, np.ndarray], seed: int) -> Figure:
    paths = {
        f"Sequence {name}": {row: states[frames] for row, states in rows.items()}
        for name, frames in table.groupby("sequence").indices.items()
    }
    actions = table.groupby("label")["action"].first().tolist()
    return plot_segmentations(paths, actions, title=f"{describe(table)} (seed {seed})")
