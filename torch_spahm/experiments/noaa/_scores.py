"""Scoring a method: each state's predictor, on its own test rows and on the whole country's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean
from typing import NamedTuple

import torch
from torch import Tensor

from torch_spahm.experiments.noaa._task import Rows, Split, pool

_Z95 = NormalDist().inv_cdf(0.975)


class Prediction(NamedTuple):
    """A Gaussian over each row's temperature, noise included: both (N,)."""

    mean: Tensor
    variance: Tensor


Predictor = Callable[[Rows], Prediction]


@dataclass(frozen=True)
class Fitted:
    """A trained method.

    Attributes:
        predictors: One for each state. States that share a model hold the same object.
        costs: Those of num_inducing, rounds and bytes_per_client that apply.
    """

    predictors: Sequence[Predictor]
    costs: dict[str, float] = field(default_factory=dict)


def score(prediction: Prediction, y: Tensor) -> dict[str, float]:
    """Return the RMSE, the mean negative log predictive density, and the 95% coverage."""
    squared = (y - prediction.mean) ** 2
    standardized = squared / prediction.variance
    return {
        "rmse": squared.mean().sqrt().item(),
        "nlpd": 0.5 * (torch.log(2 * math.pi * prediction.variance) + standardized).mean().item(),
        "coverage": (standardized <= _Z95**2).double().mean().item(),
    }


def score_states(predictors: Sequence[Predictor], split: Split) -> list[dict[str, float]]:
    """Return each state's METRIC_self and METRIC_usa, calling each distinct predictor once."""
    scores: list[dict[str, float]] = [{} for _ in predictors]
    for predict in dict.fromkeys(predictors):
        states = [state for state, each in enumerate(predictors) if each is predict]
        tests = [*(split.test_self[state] for state in states), split.test_usa]
        means, variances = (part.split([*map(len, tests)]) for part in predict(pool(tests)))
        *own, usa = map(score, map(Prediction, means, variances), (test.y for test in tests))
        for state, home in zip(states, own, strict=True):
            for metric in usa:
                scores[state] |= {f"{metric}_self": home[metric], f"{metric}_usa": usa[metric]}
    return scores


def mean_over_states(scores: Sequence[dict[str, float]]) -> dict[str, float]:
    return {metric: fmean(state[metric] for state in scores) for metric in scores[0]}
