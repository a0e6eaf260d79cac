"""How well held-out rows were predicted, in sums that add up over sites."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import rankdata

from torch_spahm._column_moments import Moments
from torch_spahm.tables._encoding import Encoding

METRICS = {"regression": "rmse", "classification": "log_loss", "clustering": "log_likelihood"}
_BANDS = 5
COUNTS = 4 + _BANDS
_LEAST_CHANCE = 1e-4  # so that one class that no site trained on costs 9 nats, and not all


@dataclass(frozen=True)
class Score:
    """One method's losses.

    Attributes:
        counts: The rows with an interval or a class, and those that it got right; the pairs of a
            site's rows in and out of a class, and those in the right order; and for each band of
            probabilities, the events less those expected.
    """

    losses: Moments = field(default_factory=Moments)
    counts: list[float] = field(default_factory=lambda: [0.0] * COUNTS)

    @classmethod
    def pooled(cls, scores: Iterable["Score"]) -> "Score":
        listed = [cls(), *scores]
        counts = np.sum([own.counts for own in listed], 0).tolist()
        return cls(Moments.pooled(own.losses for own in listed), counts)

    def metrics(self, encoding: Encoding) -> dict[str, float]:
        """The task's own metric comes first."""
        if not self.losses.count:
            return {}
        found = {METRICS[encoding.task]: metric(self.losses.mean, encoding)}
        rows, right, pairs, in_order, *gaps = self.counts
        if encoding.task == "regression" and rows:
            found["coverage"] = right / rows
        if encoding.task == "classification":
            found["auc"] = in_order / pairs if pairs else math.nan
            found |= {"calibration_error": sum(map(abs, gaps)) / rows, "accuracy": right / rows}
        return found


def metric(mean_loss: float, encoding: Encoding) -> float:
    if encoding.target is None:
        return -mean_loss
    return mean_loss if encoding.target.levels else encoding.target.scale * mean_loss**0.5


def losses_of(found: np.ndarray, y: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Return each row's squared error or log loss, (N,), given `outputs`."""
    if encoding.task == "regression":
        return (found[:, 0] - y) ** 2
    return -np.log((found * (y[:, None] == np.arange(found.shape[1]))).sum(1).clip(_LEAST_CHANCE))


def score(found: np.ndarray, y: np.ndarray, encoding: Encoding) -> Score:
    """Score one site's `outputs`. A regression's may lack the bounds."""
    losses = Moments.of(losses_of(found, y, encoding))
    if encoding.task == "regression":
        if found.shape[1] == 1:
            return Score(losses)
        inside = (found[:, 1] - 1e-9 <= y) & (y <= found[:, 2])
        return Score(losses, [len(y), float(inside.sum()), *Score().counts[2:]])
    right, events = float((found.argmax(1) == y).sum()), y[:, None] == np.arange(found.shape[1])
    if found.shape[1] == 2:
        found, events = found[:, 1:], events[:, 1:]
    sizes = events.sum(0)
    in_order = (rankdata(found, axis=0) * events).sum() - (sizes * (sizes + 1) / 2).sum()
    # The bands overlap, so that none holds one row alone with a sharp edge about it.
    shares = (1 - np.abs(found[..., None] * (_BANDS - 1) - np.arange(_BANDS))).clip(0)
    gaps = np.einsum("nc,ncb->b", events - found, shares) / found.shape[1]
    pairs = float(sizes @ (len(y) - sizes))
    return Score(losses, [len(y), right, pairs, float(in_order), *gaps.tolist()])
