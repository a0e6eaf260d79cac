"""The server's settings, and its program."""

from collections.abc import Iterable

from torch_spahm.aggregation import Arrays, Program, Shared, Sum
from torch_spahm.datasets._names import resolve
from torch_spahm.mixtures import FusedMixture
from torch_spahm.tables import _clusters
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._layers import layers
from torch_spahm.tables._records import pack, unpack
from torch_spahm.tables._scores import FINDINGS, add_scores, check_scores, summand
from torch_spahm.tables._settings import SETTINGS, Settings
from torch_spahm.tables._site import Site
from torch_spahm.tables._survey import survey

MAX_INDUCING = 300


class TableAggregator(Program):
    """Fits one model to sites' tables, for `SPAHMStrategy`. Its clients are `TableClient`s.

    The arguments are those of `fit`. Read the result with `Report.from_arrays`.
    """

    def __init__(
        self,
        target: str | None = None,
        *,
        site_column: str | None = None,
        features: Iterable[str] | None = None,
        ignore: Iterable[str] = (),
        categorical: Iterable[str] = (),
        missing: Iterable[str | float] = (),
        task: str | None = None,
        holdout: float = 0.2,
        time_column: str | None = None,
        group_column: str | None = None,
        max_inducing: int = MAX_INDUCING,
        seed: int = 0,
    ) -> None:
        if features is not None:  # the sites' effects take the place of their column
            features = _names(features)
            own = resolve(filter(None, [site_column]), features).values()
            features = [name for name in features if name not in own]
        self.settings = Settings(
            target=None if target is None else str(target),
            features=features,
            ignore=_names(ignore),
            task=task,
            holdout=holdout,
            time_column=time_column,
            group_column=group_column,
            max_inducing=max_inducing,
            seed=seed,
            site_column=site_column,
            missing=_names(missing),
            categorical=_names(categorical),
        )
        vars(self).update(vars(self.settings))  # a checkpoint records attributes of these names
        fitting = (
            [*_clusters.program(seed)._program, SCORES] if target is None else layers(self.settings)
        )
        super().__init__([*survey(self.settings), *fitting], seed=seed)

    def request(self, stage: str, state: Arrays) -> Arrays:
        asked = super().request(stage, {k: v for k, v in state.items() if k != FINDINGS})
        return {
            **asked,
            SETTINGS: pack(self.settings),
            **{k: state[k] for k in {ENCODING} & {*state}},
        }

    def _lasting(self, state: Arrays) -> Arrays:
        own = {name: state[name] for name in (ENCODING, FINDINGS) if name in state}
        return {**super()._lasting(state), **own}


def _score_clusters(site: Site, shared: Shared) -> Arrays:
    encoding, fused = unpack(shared, ENCODING, Encoding), FusedMixture.from_arrays(shared)
    site.keep(scores := site.score_clusters(encoding, fused, site.clusters(shared)))
    return summand(scores)


SCORES = Sum("holdout", statistics=_score_clusters, check=check_scores, finish=add_scores)


def _names(names: Iterable[object] | float) -> list[str]:
    is_one = isinstance(names, str) or not isinstance(names, Iterable)
    return [str(names)] if is_one else [str(name) for name in names]  # type: ignore[union-attr]
