"""What a run of the study does, and how hard each part trains."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from torch_spahm.errors import InputError
from torch_spahm.experiments._study import choose_methods
from torch_spahm.experiments.noaa._task import HoldOut

Engine = Literal["embedded", "ray"]

_BASELINES = ("persistence", "linear", "local-50")
_ONE_ROUND = ("spahm", "spahm-posterior")
_MANY_ROUNDS = ("spahm-exact", "spahm-fine", "spahm-personal")
NEARBY_METHODS = ("spahm-nearby", "linear-nearby", "trees-nearby")
_POOLED = ("pooled", "trees", "neighbours")
_CONTROLS = ("robust-bcm", "union-greedy", "fedavg", "exact-random", "exact-kmeans")
_FINE_CONTROLS = ("fine-clustered", "fine-thinned", "fine-random")
METHODS = (
    *_BASELINES,
    "local-300",
    *_ONE_ROUND,
    *_MANY_ROUNDS,
    *_POOLED,
    *NEARBY_METHODS,
    *_CONTROLS,
    *_FINE_CONTROLS,
    "private",
)
FINE_METHODS = {"spahm-fine", "spahm-personal", *_FINE_CONTROLS}
UNFRAMED = {"persistence", "neighbours", "local-50", "local-300", "spahm", "private"}
_NEED_YESTERDAY = ("persistence", "neighbours", *NEARBY_METHODS)


@dataclass(frozen=True)
class Settings:
    """All of it is recorded in results.json.

    Attributes:
        rows: Training rows in each state, or None for all that are not held out.
        lag: Whether the previous day's temperature is a feature.
        max_inducing: The most fused points. Past it, the most informative are kept.
        refinement_rounds: The most, in the methods that send exact sums, or None for their default.
        split: What is held out: any rows, some stations, or the last days.
        min_rows: The fewest rows that a point of the fine layer stands for.
        fine_points: The most points in the fine layer.
        epsilon: The privacy loss of the method `private`.
        test_rows: The size of the USA test set, and of the states' own test sets together.
        local_iterations: The L-BFGS budget of each state's model.
    """

    methods: list[str]
    rows: int | None = 2000
    lag: bool = True
    engine: Engine = "embedded"
    max_inducing: int = 300
    refinement_rounds: int | None = None
    split: HoldOut = "rows"
    min_rows: int = 3
    fine_points: int = 50_000
    epsilon: float = 1.0
    test_rows: int = 10_000
    local_iterations: int = 200


def noaa_settings(methods: str | None, *, lag: bool, **options: Any) -> Settings:
    chosen = choose_methods(methods, METHODS, default=(*_BASELINES, *_ONE_ROUND, "robust-bcm"))
    # Without the lag, these see what no other may, and so run only if they are named.
    unfair = [name for name in _NEED_YESTERDAY if not lag and name not in (methods or "").lower()]
    return Settings(
        [name for name in _usable(chosen, methods) if name not in unfair], lag=lag, **options
    )


def _usable(chosen: list[str], methods: str | None) -> list[str]:
    """Leave `private` out of all the methods if its extra is missing, and refuse it by name."""
    if "private" in chosen and not find_spec("opendp"):
        if "private" in (methods or "").lower():
            raise InputError("The method private needs OpenDP: install torch-spahm[private].")
        return [name for name in chosen if name != "private"]
    return chosen


def demo_settings(methods: str | None, engine: Engine) -> Settings:
    chosen = choose_methods(methods, METHODS, default=(*_BASELINES, "spahm", "spahm-fine"))
    budget: dict[str, Any] = {"max_inducing": 150, "refinement_rounds": 0, "local_iterations": 30}
    return Settings(_usable(chosen, methods), rows=None, engine=engine, test_rows=2000, **budget)
