"""`torch-spahm mocap`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from torch_spahm.cli._options import Methods, Out, Repeats, Seed
from torch_spahm.cli._terminal import Column, print_files, print_scores, progress_bars, say
from torch_spahm.errors import InputError
from torch_spahm.experiments._study import choose_methods

_OVERALL = [
    Column("hamming", "Hamming"),
    Column("ari", "ARI"),
    Column("num_states", "states", ".1f"),
    Column("seconds", "CPU\nseconds", ".1f"),
]
_BY_SUBJECT = [Column("hamming_own", "Hamming"), Column("ari_own", "ARI")]


def mocap(
    data: Annotated[
        Path,
        Option(metavar="PATH", help="mocap6.mat, its folder, or a folder of its sequences as CSV."),
    ],
    methods: Methods = None,
    restarts: Annotated[
        int, Option(min=1, metavar="N", help="Climbs for each model. The best bound is kept.")
    ] = 4,
    noise_prior: Annotated[
        str, Option(metavar="X|learned", help="The larger, the fewer and broader the states.")
    ] = "4",
    iterations: Annotated[
        int, Option(min=1, metavar="N", help="Sweeps of the beta-process HMM's sampler.")
    ] = 300,
    seed: Seed = 0,
    repeats: Repeats = 1,
    out: Out = Path("results/mocap"),
) -> None:
    """Two subjects fuse their HMMs of exercise routines: the paper's motion-capture study.

    Methods: spahm, local, kmeans-matching, joint, spahm-parameters, kmeans-log-noise. On
    request: bp-hmm, and its variants bp-hmm-spahm, -unannealed, -births, -splits and -prior. The
    data is at github.com/michaelchughes/mocap6dataset.
    """
    weight = _parse_noise_prior(noise_prior)

    from torch_spahm.datasets import read_mocap
    from torch_spahm.experiments.mocap import (
        DEFAULT_METHODS,
        METHODS,
        PAPER_STATES,
        Settings,
        describe,
        run_mocap,
    )

    chosen = choose_methods(methods, list(METHODS), DEFAULT_METHODS)
    settings = Settings(chosen, restarts, weight, iterations=iterations)
    table = read_mocap(data)
    say(describe(table))
    with progress_bars() as progress:
        summary = run_mocap(
            table, str(data), settings, seed=seed, repeats=repeats, out=out, progress=progress
        )
    print_scores("All sequences together", summary, _OVERALL, {"paper:\nstates": PAPER_STATES})
    print_scores("Each subject scored alone", summary, _BY_SUBJECT)
    print_files(summary)


def _parse_noise_prior(text: str) -> float | None:
    if text.strip().lower() == "learned":
        return None
    try:
        return float(text)
    except ValueError:
        raise InputError(
            f"Expected 'learned' or a positive number for --noise-prior, got {text!r}."
        ) from None
