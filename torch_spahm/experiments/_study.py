"""What every study shares: seeded repetitions, their summary, and the files that record them."""

import json
import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, TypeVar

from rich.progress import Progress

from torch_spahm._atomic import atomic_path
from torch_spahm.errors import InputError

if TYPE_CHECKING:
    from torch_spahm.plots import Figure

T = TypeVar("T")
Scores = dict[str, dict[str, float]]
"""Each method's value of each metric."""

RESULTS_FILE = "results.json"
_RESULTS_VERSION = 1


@dataclass(frozen=True)
class Repetition:
    """What one seeded run found.

    Attributes:
        methods: Its scores. A method may leave out a metric that does not apply to it.
        details: Anything else worth keeping, as JSON-able values.
        plots: A function that draws each picture, by file name. The first repetition's are saved.
    """

    methods: Scores
    details: Mapping[str, Any] = field(default_factory=dict)
    plots: Mapping[str, Callable[[], "Figure"]] = field(default_factory=dict)


@dataclass(frozen=True)
class Summary:
    """Each metric's mean and, as ``METRIC_std``, its sample standard deviation (0 for one run)."""

    methods: Scores
    repeats: int
    files: list[Path]


def run_study(
    name: str,
    run_once: Callable[[int], Repetition],
    settings: Mapping[str, Any],
    *,
    seed: int,
    repeats: int,
    out: Path,
    progress: Progress,
) -> Summary:
    """Call `run_once` with seed, seed + 1, ..., and rewrite `out`/results.json after each call."""
    if repeats < 1:
        raise InputError(f"Expected at least 1 repetition, got {repeats}.")
    prepare_folder(out)
    runs: list[dict[str, Any]] = []
    files = [out / RESULTS_FILE]
    for own_seed in track(range(seed, seed + repeats), "Repetitions", progress):
        found = run_once(own_seed)
        runs.append({"seed": own_seed, "methods": found.methods, **found.details})
        methods = _summarize([run["methods"] for run in runs])
        record = {
            "format": "torch-spahm/results",
            "version": _RESULTS_VERSION,
            "study": name,
            "settings": {**settings, "seed": seed, "repeats": repeats},
            "methods": methods,
            "repetitions": runs,
        }
        with atomic_path(out / RESULTS_FILE) as scratch:
            scratch.write_text(json.dumps(_strict(record), indent=1) + "\n", encoding="utf-8")
        if own_seed == seed:
            for file_name, draw in found.plots.items():
                files.append(out / file_name)
                with atomic_path(files[-1]) as scratch:
                    draw().savefig(scratch)
    return Summary(methods, repeats, files)


def prepare_folder(out: Path) -> None:
    """Fail now, and not after the work, if results cannot be written to `out`."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to the folder {out}: {error.strerror}. Choose another with --out."
        ) from error


def choose_methods(asked: str | None, known: Sequence[str], default: Iterable[str]) -> list[str]:
    """Expand a comma-separated list, which may include "default" and "all", in `known`'s order."""
    groups = {"default": list(default), "all": known, **{name: [name] for name in known}}
    names = ("default" if asked is None else asked).lower().replace(",", " ").split() or [""]
    if unknown := [name for name in names if name not in groups]:
        raise InputError(f"Expected methods among {', '.join(groups)}; got {unknown[0]!r}.")
    return [method for method in known if any(method in groups[name] for name in names)]


def track(items: Collection[T], description: str, progress: Progress) -> Iterator[T]:
    """Iterate under a bar that goes away when the loop ends."""
    task = progress.add_task(description, total=len(items))
    try:
        for item in items:
            yield item
            progress.advance(task)
    finally:
        progress.remove_task(task)


def _summarize(runs: Sequence[Scores]) -> Scores:
    values: dict[str, dict[str, list[float]]] = {}
    for run in runs:
        for method, metrics in run.items():
            for metric, value in metrics.items():
                values.setdefault(method, {}).setdefault(metric, []).append(float(value))
    summary: Scores = {method: {} for method in values}
    for method, columns in values.items():
        for metric, seen in columns.items():
            finite = all(map(math.isfinite, seen))
            spread = (stdev(seen) if len(seen) > 1 else 0.0) if finite else math.nan
            mean = fmean(seen) if finite else math.nan
            summary[method] |= {metric: mean, f"{metric}_std": spread}
    return summary


def _strict(value: Any) -> Any:
    """Make a value valid JSON, which has no NaN, no paths and no NumPy numbers."""
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if hasattr(value, "tolist"):
        return _strict(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
