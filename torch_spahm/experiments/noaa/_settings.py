"""What a run of the study does, and how hard each part trains."""

from dataclasses import dataclass
from typing import Literal

from torch_spahm.experiments._study import choose_methods

Engine = Literal["embedded", "ray"]

_BASELINES = ("persistence", "linear", "local-50")
_ONE_ROUND = ("spahm", "spahm-posterior")
_MANY_ROUNDS = ("spahm-exact", "spahm-personal")
_CONTROLS = ("robust-bcm", "exact-random", "exact-kmeans")
METHODS = (*_BASELINES, "local-300", *_ONE_ROUND, *_MANY_ROUNDS, "pooled", *_CONTROLS)


@dataclass(frozen=True)
class Settings:
    """All of it is recorded in results.json.

    Attributes:
        rows: Training rows in each state, or None for all that are not held out.
        lag: Whether the previous day's temperature is a feature.
        max_inducing: The most fused points. Past it, the most informative are kept.
        learning_steps: Gradient steps up the pooled bound in the methods that send exact sums, or
            None for two rounds in which the server learns by itself.
        learning_rows: The most rows of a state that this learning reads. The last sums read all.
        test_rows: The size of the USA test set, and of the states' own test sets together.
        local_iterations: The L-BFGS budget of each state's model.
        local_search_rows: The most rows that this search sees. The posterior uses them all.
        pooled_iterations: As `local_iterations`, for the pooled model.
        pooled_search_rows: As `local_search_rows`, for the pooled model.
    """

    methods: list[str]
    rows: int | None = 2000
    lag: bool = True
    engine: Engine = "embedded"
    max_inducing: int = 300
    learning_steps: int | None = None
    learning_rows: int = 2000
    test_rows: int = 10_000
    local_iterations: int = 200
    local_search_rows: int = 10_000
    pooled_iterations: int = 300
    pooled_search_rows: int = 100_000


def noaa_settings(
    methods: str | None,
    *,
    rows: int | None,
    lag: bool,
    engine: Engine,
    max_inducing: int,
    learning_steps: int | None,
) -> Settings:
    chosen = choose_methods(methods, METHODS, default=(*_BASELINES, *_ONE_ROUND, "robust-bcm"))
    if not lag and "persistence" not in (methods or "").lower():
        chosen = [name for name in chosen if name != "persistence"]  # it sees what no other may
    return Settings(chosen, rows, lag, engine, max_inducing, learning_steps)


def demo_settings(methods: str | None, engine: Engine) -> Settings:
    chosen = choose_methods(methods, METHODS, default=(*_BASELINES, "spahm"))
    return Settings(chosen, rows=300, engine=engine, test_rows=3000, local_iterations=60)
