"""Predictors that owe nothing to SPAHM."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from sklearn.ensemble import HistGradientBoostingRegressor
from torch import Tensor

from torch_spahm.experiments.noaa._scores import Prediction, Predictor
from torch_spahm.experiments.noaa._task import PLACE, Rows
from torch_spahm.gp import SparseGP


def persistence(train: Rows) -> Predictor:
    """Repeat yesterday, with the spread that this had on the training rows."""
    variance = (train.y - train.previous).square().mean()
    return lambda rows: Prediction(rows.previous, variance.expand(len(rows)))


def linear(train: Rows) -> Predictor:
    """Ordinary least squares on the same features."""
    centre, level = train.x.mean(0), train.y.mean()
    weights = torch.linalg.lstsq(train.x - centre, train.y - level, driver="gelsd").solution
    variance = ((train.x - centre) @ weights + level - train.y).square().mean()
    return lambda rows: Prediction((rows.x - centre) @ weights + level, variance.expand(len(rows)))


def sparse_gp(model: SparseGP) -> Predictor:
    @torch.no_grad()
    def predict(rows: Rows) -> Prediction:
        latent = model(rows.x)
        return Prediction(latent.mean, latent.variance + model.likelihood.noise)

    return predict


def robust_committee(experts: Sequence[SparseGP]) -> Predictor:
    """The robust Bayesian committee machine, for experts that each have their own prior.

    Expert j counts β_j = ½ log(prior variance / posterior variance) times. Its own prior is
    divided out, and the average prior multiplied in once. With one prior for all, this is the
    usual formula. The noise is the experts', weighted by the precision that each adds.
    """

    @torch.no_grad()
    def predict(rows: Rows) -> Prediction:
        prior_mean = _column([expert.mean_module.constant for expert in experts])
        prior_variance = _column([expert.covar_module.outputscale for expert in experts])
        noise = _column([expert.likelihood.noise for expert in experts])
        moments = [(f.mean, f.variance) for f in (expert(rows.x) for expert in experts)]
        mean, variance = map(torch.stack, zip(*moments, strict=True))  # (J, N)

        weight = 0.5 * (prior_variance / variance).log().clamp_min(0)
        added = weight * (1 / variance - 1 / prior_variance)
        shift = weight * (mean / variance - prior_mean / prior_variance)
        base = 1 / prior_variance.mean()
        precision = base + added.sum(0)
        return Prediction(
            (base * prior_mean.mean() + shift.sum(0)) / precision,
            (1 + base * noise.mean() + (added * noise).sum(0)) / precision,
        )

    return predict


def _column(scalars: Sequence[Tensor]) -> Tensor:
    return torch.stack([scalar.reshape(1) for scalar in scalars])


def trees(train: Rows, seed: int) -> Predictor:
    """Gradient-boosted trees, grown until a tenth of the rows, held out, stop improving."""
    x, y = train.x.numpy(), train.y.numpy()
    model = HistGradientBoostingRegressor(
        max_iter=2000, max_leaf_nodes=255, early_stopping=True, random_state=seed
    ).fit(x, y)
    variance = torch.tensor(-2 * model.validation_score_[-1])  # the loss is half the squared error
    return lambda rows: Prediction(
        torch.from_numpy(model.predict(rows.x.numpy())), variance.expand(len(rows))
    )


def forecasting_trees(train: Rows, seed: int) -> Predictor:
    """The same, stopped by whole weeks that are held out, or they would learn each day's weather.

    The first two inputs are the season's sine and cosine.
    """
    x, y = train.x.numpy(), train.y.numpy()
    week = np.unique(np.arctan2(x[:, 0], x[:, 1]) * 26 // np.pi, return_inverse=True)[1]
    held = (week % 5 == week.max() % 5) & (week > 0) if week.any() else np.arange(len(y)) % 5 == 0

    def grown(rows: Any, leaves: int, count: int) -> Any:
        options = {"max_leaf_nodes": leaves, "max_iter": count, "random_state": seed}
        return HistGradientBoostingRegressor(early_stopping=False, **options).fit(x[rows], y[rows])

    error, leaves, count = min(
        (np.mean((guess - y[held]) ** 2), leaves, done + 1)
        for leaves in (4, 16, 64)
        for done, guess in enumerate(grown(~held, leaves, 300).staged_predict(x[held]))
    )
    model, variance = grown(slice(None), leaves, count), torch.tensor(error)
    return lambda rows: Prediction(
        torch.from_numpy(model.predict(rows.x.numpy())), variance.expand(len(rows))
    )


def neighbours(train: Rows) -> Predictor:
    """Repeat yesterday, plus the mean change that day at the five nearest stations that report."""

    def located(rows: Rows) -> np.ndarray:
        east, north = np.radians(rows.x[:, PLACE].numpy()).T
        globe = [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]
        return np.column_stack([*globe, 10 * rows.dates()])  # any two days are out of reach

    tree, changes = KDTree(located(train)), np.append((train.y - train.previous).numpy(), 0)

    def guess(rows: Rows, first: int) -> tuple[Tensor, Tensor]:
        distances, found = tree.query(
            located(rows), range(first, first + 5), distance_upper_bound=3
        )
        count = np.isfinite(distances).sum(1)
        return rows.previous + torch.tensor(changes[found].sum(1) / count.clip(1)), torch.tensor(
            count
        )

    left_out = (guess(train, 2)[0] - train.y).square().mean()

    def predict(rows: Rows) -> Prediction:
        mean, count = guess(rows, 1)
        return Prediction(mean, left_out.where(count > 0, np.mean(changes**2)))

    return predict
