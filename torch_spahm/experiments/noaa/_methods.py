"""The methods of the table. They share one split, one set of local models and each federation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from rich.progress import Progress
from sklearn.cluster import KMeans
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from torch_spahm import Policy, gp
from torch_spahm.experiments._study import track
from torch_spahm.experiments.noaa import _baselines as baselines
from torch_spahm.experiments.noaa import _fedavg, _fine_controls
from torch_spahm.experiments.noaa._federation import Federated, federate
from torch_spahm.experiments.noaa._framing import Framing
from torch_spahm.experiments.noaa._private import public_bounds, seasonal
from torch_spahm.experiments.noaa._scores import Fitted, Prediction, Predictor
from torch_spahm.experiments.noaa._settings import (
    FINE_METHODS,
    NEARBY_METHODS,
    UNFRAMED,
    Settings,
)
from torch_spahm.experiments.noaa._task import Rows, Split, pool
from torch_spahm.gp._maths.fine_layer import FineLayer, join
from torch_spahm.gp._maths.points import most_informative
from torch_spahm.gp._modes import MODES
from torch_spahm.gp._stages import fine

LOCAL_POINTS = 50
# The most rows that each search reads. A posterior, and the last sums, use them all.
_LOCAL_ROWS, _LEARNING_ROWS, _POOLED_ROWS, _KMEANS_ROWS = 10_000, 2000, 100_000, 30_000
_POOLED_ITERATIONS, _FEDAVG_ROUNDS = 300, 100
_PERSONAL_ITERATIONS = 30  # the fine layer does the work, and 300 score the same


@dataclass
class Trial:
    """One repetition. Each costly step is done when a method first needs it, and only once."""

    split: Split
    settings: Settings
    seed: int
    progress: Progress
    limits: dict[str, Any] = field(default_factory=dict)
    federations: dict[str, Federated] = field(default_factory=dict)
    framed: dict[Framing, "Trial"] = field(default_factory=dict)

    def framing(self, method: str) -> Framing:
        return Framing(self.settings.lag, self.settings.split == "future", method in NEARBY_METHODS)

    def under(self, framing: Framing) -> "Trial":
        """Return the trial of the methods that see the training rows in this way."""
        if framing not in self.framed:
            split = replace(self.split, train=[*map(framing, self.split.train)])
            limits = framing.limits(split.train[0].x.shape[1])
            self.framed[framing] = Trial(split, self.settings, self.seed, self.progress, limits)
        return self.framed[framing]

    def fit(self, method: str) -> Fitted:
        if method in UNFRAMED:
            return FITTERS[method](self)
        framing = self.framing(method)
        fitted = FITTERS[method](self.under(framing))
        restored = {each: framing.restored(each) for each in fitted.predictors}
        return Fitted([restored[each] for each in fitted.predictors], fitted.costs)

    @cached_property
    def local_models(self) -> list[gp.SparseGP]:
        return self.train_locally(LOCAL_POINTS)

    @cached_property
    def pooled_rows(self) -> Rows:
        return pool(self.split.train)

    @property
    def fused_size(self) -> int:
        """How many points the match finds, in any mode but the paper's, which has its own."""
        run = self.federations.get("fine", self.federations.get("exact")) or self.matched(
            "posterior"
        )
        return len(run.arrays["atoms"])

    def train_locally(self, size: int) -> list[gp.SparseGP]:
        budget: dict[str, Any] = {
            **self.limits,
            "max_iterations": self.settings.local_iterations,
            "max_rows": _LOCAL_ROWS,
        }
        states = track(self.split.train, f"Training each state's {size}-point GP", self.progress)
        return [gp.fit_sparse_gp(s.x, s.y, size, self.seed, **budget) for s in states]

    def matched(self, mode: str) -> Federated:
        if mode == "exact" and not FINE_METHODS.isdisjoint(self.settings.methods):
            return self.matched("fine").before_fine_layer()
        if mode not in self.federations:
            self.federations[mode] = self.federate(mode)
        return self.federations[mode]

    @cached_property
    def fine_uploads(self) -> FineLayer:
        """The points that the states sent for the fine layer, before they were matched."""
        arrays = self.matched("fine").arrays
        survey = fine.Survey(torch.tensor(len(self.pooled_rows), dtype=torch.float64))
        asked = self._aggregator("fine").request(fine.POINTS, {**arrays, **survey.write()})
        states = zip(self.local_models, self.split.train, strict=True)
        return join(
            arrays,
            [
                gp.GPClient(m, s.x, s.y, policy=Policy.open()).reply(fine.POINTS, asked)
                for m, s in states
            ],
        )

    def federate(self, mode: str, points: Tensor | None = None) -> Federated:
        aggregator, engine = self._aggregator(mode, points), self.settings.engine
        return federate(aggregator, self.local_models, self.split.train, engine, self.progress)

    def _aggregator(self, mode: str, points: Tensor | None = None) -> gp.GPAggregator:
        return gp.GPAggregator(
            mode,
            max_inducing=self.settings.max_inducing,
            refinement_rounds=self.settings.refinement_rounds if MODES[mode].plan else None,
            learning_rows=_LEARNING_ROWS,
            min_rows=self.settings.min_rows,
            max_fine_points=self.settings.fine_points,
            points=points,
            seed=self.seed,
        )

    def shared_by_all(self, predictor: Predictor, costs: dict[str, float]) -> Fitted:
        return Fitted([predictor] * len(self.split.states), costs)


def _persistence(trial: Trial) -> Fitted:
    return Fitted([*map(baselines.persistence, trial.split.train)], _costs(0))


def _on_pooled_rows(fit: Callable[[Rows], Predictor], trial: Trial) -> Fitted:
    return trial.shared_by_all(fit(trial.pooled_rows), _pooling_costs(trial, 0))


def _trees(trial: Trial) -> Fitted:
    fit = baselines.forecasting_trees if trial.settings.split == "future" else baselines.trees
    return _on_pooled_rows(partial(fit, seed=trial.seed), trial)


def _local(size: int, trial: Trial) -> Fitted:
    models = trial.local_models if size == LOCAL_POINTS else trial.train_locally(size)
    points = np.mean([len(gp.get_inducing_points(model)) for model in models])
    return Fitted([*map(baselines.sparse_gp, models)], _costs(float(points)))


def _paper(trial: Trial) -> Fitted:
    run = trial.matched("paper")
    own = (gp.GPClient(model).predictor(run.arrays) for model in trial.local_models)
    return Fitted([*map(_predictor, own)], run.costs)


def _fused(mode: str, trial: Trial) -> Fitted:
    return _from_run(trial.matched(mode), trial)


def _personal(trial: Trial) -> Fitted:
    run = trial.matched("fine")
    shared = gp.FusedGP.from_arrays(run.arrays)
    states = track(trial.split.train, "Fitting each state's correction", trial.progress)
    fit = partial(gp.PersonalGP.fit, seed=trial.seed, max_iterations=_PERSONAL_ITERATIONS)
    own = (fit(shared, rows.x, rows.y) for rows in states)
    return Fitted([*map(_predictor, own)], run.costs)


def _pooled(trial: Trial) -> Fitted:
    rows, size = trial.pooled_rows, trial.fused_size
    model = gp.fit_sparse_gp(
        rows.x,
        rows.y,
        size,
        trial.seed,
        max_iterations=_POOLED_ITERATIONS,
        max_rows=_POOLED_ROWS,
        **trial.limits,
    )
    return trial.shared_by_all(baselines.sparse_gp(model), _pooling_costs(trial, size))


def _committee(trial: Trial) -> Fitted:
    models = trial.local_models
    points = [gp.get_inducing_points(model) for model in models]
    # Each sends its points, q's mean and triangular root, the lengthscales and three scalars.
    numbers = [
        m * width + m + m * (m + 1) / 2 + width + 3 for m, width in (z.shape for z in points)
    ]
    costs = _costs(sum(map(len, points)), 1, points[0].element_size() * float(np.mean(numbers)))
    return trial.shared_by_all(baselines.robust_committee(models), costs)


def _exact_at_random(trial: Trial) -> Fitted:
    x = trial.pooled_rows.x
    chosen = np.random.default_rng(trial.seed).permutation(len(x))[: trial.fused_size]
    return _from_run(trial.federate("exact", x[chosen]), trial)


def _exact_at_kmeans(trial: Trial) -> Fitted:
    return _from_run(trial.federate("exact", _kmeans_points(trial)), trial)


def _kmeans_points(trial: Trial) -> Tensor:
    scaler = StandardScaler()
    x = scaler.fit_transform(trial.pooled_rows.x.numpy())
    sample = np.random.default_rng(trial.seed).permutation(x)[:_KMEANS_ROWS]
    centres = KMeans(trial.fused_size, random_state=trial.seed).fit(sample).cluster_centers_
    return torch.from_numpy(scaler.inverse_transform(centres))


def _union_greedy(trial: Trial) -> Fitted:
    """One round at the most informative of the states' own points, unmatched and unmoved."""
    fused = gp.FusedGP.from_arrays(trial.matched("posterior").arrays)
    union = torch.cat([gp.get_inducing_points(model) for model in trial.local_models])
    kept = most_informative(fused._prior, union, torch.ones(len(union)), len(fused.counts))
    return _from_run(trial.federate("posterior", union[kept]), trial)


def _averaged(trial: Trial) -> Fitted:
    train, points, rounds = trial.split.train, _kmeans_points(trial), _FEDAVG_ROUNDS
    predictor, size = _fedavg.fedavg(train, points, rounds, trial.seed)
    turns = rounds * min(_fedavg.SAMPLED / len(train), 1)
    return trial.shared_by_all(predictor, _costs(len(points), rounds, turns * size))


def _private(trial: Trial) -> Fitted:
    lag, (bounds, targets) = trial.settings.lag, public_bounds(trial.settings.lag)
    data = [seasonal(rows, lag) for rows in trial.split.train]
    fused = gp.fuse_private(data, (*bounds,), targets, trial.settings.epsilon)

    def predict(rows: Rows) -> Prediction:
        change = fused.predict(seasonal(rows, lag)[0], observation_noise=True)
        return Prediction(change.mean + lag * rows.previous, change.variance)

    size = len(fused.counts)
    sent = 16 * ((size + 1) * (size + 2) // 2 + 3)  # a masked triangle, and three counts
    return trial.shared_by_all(predict, _costs(size, 1, sent))


def _fine_control(reduce: Callable[[FineLayer, int, int], FineLayer], trial: Trial) -> Fitted:
    run = trial.matched("fine")
    if count := len(run.arrays.get("atoms/fine", ())):
        layer = reduce(trial.fine_uploads, count, trial.seed)
        run = Federated({**run.arrays, **layer.write()}, run.sent)
    return _from_run(run, trial)


FITTERS: Mapping[str, Callable[[Trial], Fitted]] = {
    "persistence": _persistence,
    "linear": partial(_on_pooled_rows, baselines.linear),
    "local-50": partial(_local, LOCAL_POINTS),
    "local-300": partial(_local, 300),
    "spahm": _paper,
    "spahm-posterior": partial(_fused, "posterior"),
    "spahm-exact": partial(_fused, "exact"),
    "spahm-fine": partial(_fused, "fine"),
    "spahm-personal": _personal,
    "pooled": _pooled,
    "trees": _trees,
    "neighbours": partial(_on_pooled_rows, baselines.neighbours),
    "spahm-nearby": lambda trial: _from_run(trial.federate("exact"), trial),
    "linear-nearby": partial(_on_pooled_rows, baselines.linear),
    "trees-nearby": _trees,
    "robust-bcm": _committee,
    "union-greedy": _union_greedy,
    "fedavg": _averaged,
    "private": _private,
    "exact-random": _exact_at_random,
    "exact-kmeans": _exact_at_kmeans,
    "fine-clustered": partial(_fine_control, _fine_controls.clustered),
    "fine-thinned": partial(_fine_control, _fine_controls.thinned),
    "fine-random": partial(_fine_control, _fine_controls.sampled),
}


def _from_run(run: Federated, trial: Trial) -> Fitted:
    return trial.shared_by_all(_predictor(gp.FusedGP.from_arrays(run.arrays)), run.costs)


def _predictor(model: gp.FusedGP | gp.PersonalGP) -> Predictor:
    def predict(rows: Rows) -> Prediction:
        targets = model.predict(rows.x, observation_noise=True)
        return Prediction(targets.mean, targets.variance)

    return predict


def _costs(points: float, rounds: int = 0, sent: float = 0) -> dict[str, float]:
    return {"num_inducing": points, "rounds": rounds, "bytes_per_client": sent}


def _pooling_costs(trial: Trial, points: int) -> dict[str, float]:
    """Pooling is one round in which each state sends its rows."""
    rows = trial.pooled_rows
    return _costs(points, 1, (rows.x.nbytes + rows.y.nbytes) / len(trial.split.states))
