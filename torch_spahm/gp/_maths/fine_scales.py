"""Learning the fine layer's kernel from how well each row's nearest neighbours predict it.

Two residuals have the correlation share·exp(-distance), with distances in lengthscales, and the
rest of their variance is noise. A position, (D + 1,), holds the log lengthscales and the logit of
the share. The score is the leave-one-out log density, climbed by Fisher scoring.
"""

from operator import itemgetter
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit
from torch import Tensor

_NEIGHBOURS = 8
_PROBES, _MOST_PROBES = 400, 1600  # to compare the starts, and to go on from the best
_HELD_OUT = 4000  # with 400, a lone client could not show even a gain of 13% in RMSE
_LEAST_ROWS = 2 * (_NEIGHBOURS + 1)
_STARTS = (0.03, 0.15, 0.75)  # in standard deviations: from a long one alone, all looks like noise
_STEPS = 8
_REACH = 9.0  # the most that a lengthscale's logarithm may stray from that of the deviation
_MOST_LOGIT = 5.0  # keeps some noise, without which repeated inputs are singular
_SIGNIFICANT = 3.0  # standard errors


class Scales(NamedTuple):
    """One client's position, and what it gained over plain noise on rows that did not choose it.

    `gain` is in nats, and `gain_variance` is the variance of that sum.
    """

    position: np.ndarray
    gain: float
    gain_variance: float


class Score(NamedTuple):
    """Each probe's gain over plain noise, (n,); their sum's gradient and Fisher information."""

    gains: np.ndarray
    gradient: np.ndarray
    information: np.ndarray


def learn_scales(x: Tensor, residuals: Tensor, coarse: Tensor) -> Scales:
    """The shared points `coarse`, (M, D), show each feature's range in the whole federation."""
    spread = coarse.std(0, correction=0).maximum(x.std(0, correction=0))
    given = x - x.mean(0), residuals, spread.where(spread > 0, 1)
    return learn(*(part.numpy(force=True) for part in given))


def kernel_of(position: np.ndarray | None, like: Tensor) -> dict[str, Tensor]:
    if position is None:
        return {}
    found = like.new_tensor(position)
    return {"lengthscales/fine": found[:-1].exp(), "share/fine": found[-1].sigmoid()}


def learn(x: np.ndarray, residuals: np.ndarray, spread: np.ndarray) -> Scales:
    """Search on inputs (N, D) and residuals (N,). `spread`, (D,), is each feature's deviation."""
    centre = np.append(np.log(spread), 0.0)
    if len(x) < _LEAST_ROWS or np.count_nonzero(residuals) < len(x) / 2:
        return Scales(centre, 0.0, 0.0)
    rows = np.random.default_rng(0).permutation(len(x))[: _MOST_PROBES + _HELD_OUT]
    probes, held_out = np.split(rows, [min(_MOST_PROBES, (len(rows) + 1) // 2)])
    reach = np.append(np.full(len(spread), _REACH), _MOST_LOGIT)

    def climb(position: np.ndarray, chosen: np.ndarray) -> tuple[float, np.ndarray]:
        seen = []
        for _ in range(_STEPS):
            found = score(position, x, residuals, chosen)
            seen.append((found.gains.sum(), position))
            # A unit prior on each step stills the directions about which the rows say nothing.
            step = np.linalg.solve(found.information + np.eye(len(position)), found.gradient)
            if step @ found.gradient < 1:  # under half a nat is left to gain
                break
            position = (position + step.clip(-1, 1)).clip(centre - reach, centre + reach)
        return max(seen, key=itemgetter(0))

    starts = (np.append(np.log(start * spread), 1.0) for start in _STARTS)
    gain, best = max((climb(start, probes[:_PROBES]) for start in starts), key=itemgetter(0))
    if len(probes) > _PROBES and gain > len(best):  # more than fitting the position would gain
        best = climb(best, probes)[1]
    parts = np.array_split(held_out, -(-len(held_out) // _PROBES))
    gains = np.concatenate([score(best, x, residuals, part).gains for part in parts])
    return Scales(best, float(gains.sum()), float(len(gains) * gains.var()))


def agree(found: list[Scales]) -> np.ndarray | None:
    """Return the median position of the clients that gain, or None if chance explains the gain."""
    gain, variance = sum(own.gain for own in found), sum(own.gain_variance for own in found)
    if gain <= _SIGNIFICANT * np.sqrt(variance):
        return None
    return np.median([own.position for own in found if own.gain > 0], axis=0)


def score(position: np.ndarray, x: np.ndarray, residuals: np.ndarray, probes: np.ndarray) -> Score:
    """Predict the rows `probes`, (n,), each from its neighbours, at the best overall variance."""
    scaled, share = x / np.exp(position[:-1]), expit(position[-1])
    tree = KDTree(scaled, leafsize=32, compact_nodes=False, balanced_tree=False)  # quick to build
    nearest = tree.query(scaled[probes], _NEIGHBOURS + 1)[1]
    # Each probe goes last. Among equal inputs it may not have been found, and ousts the farthest.
    rows = np.take_along_axis(nearest, np.argsort(nearest == probes[:, None], 1, stable=True), 1)
    rows[:, -1] = probes
    squares = np.square(scaled[rows][:, :, None] - scaled[rows][:, None])
    distance, identity = np.sqrt(squares.sum(-1)), np.eye(_NEIGHBOURS + 1)
    between = share * np.exp(-distance) * (1 - identity)
    joint, values = between + identity, residuals[rows]

    given = np.stack([joint[:, :-1, -1], values[:, :-1]], -1)
    weights, whitened = np.linalg.solve(joint[:, :-1, :-1], given).transpose(2, 0, 1)
    contrast = np.pad(-weights, ((0, 0), (0, 1)), constant_values=1)
    error, variance = (contrast * values).sum(1), (contrast * joint[:, -1]).sum(1)

    # The slopes of `joint`, (n, k, k, D + 1), and from them those of each mean and log variance.
    by_lengthscale = squares * (between / distance.clip(1e-12))[..., None]
    slopes = np.concatenate([by_lengthscale, (1 - share) * between[..., None]], -1)
    moved = np.einsum("nj,njip->nip", contrast, slopes, optimize=True)
    of_mean = np.einsum("ni,nip->np", whitened, moved[:, :-1])
    of_variance = np.einsum("ni,nip->np", contrast, moved) / variance[:, None]
    of_variance -= of_variance.mean(0)  # the overall variance follows

    variance = variance * np.mean(error**2 / variance).clip(1e-300)
    plain = np.mean(values[:, -1] ** 2).clip(1e-300)
    misfit = error**2 / variance
    return Score(
        (np.log(plain / variance) + values[:, -1] ** 2 / plain - misfit) / 2,
        (error / variance) @ of_mean + (misfit - 1) @ of_variance / 2,
        (of_mean.T / variance) @ of_mean + of_variance.T @ of_variance / 2,
    )
