"""Inducing points that a site may show: few enough for its rows, and none that gives a row away."""

import hashlib
import math
import warnings

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor

from torch_spahm.aggregation import Shared
from torch_spahm.gp._maths.metric import lengthscales
from torch_spahm.gp._maths.points import most_informative
from torch_spahm.gp._maths.posterior import CHUNK
from torch_spahm.gp._maths.prior import Prior

_REFERENCE_ROWS = 400
_RARE = 0.05
_FALSE_ALARMS = 1e-4
_ONE_DOMINATES = 2 * math.log(10)  # in squared lengthscales: a tenth of the correlation
_BLUR = 0.1  # of a lengthscale, within which the match takes points for copies


class PrivacyWarning(UserWarning):
    """Under an open policy, inducing points that are, or all but are, training inputs are sent."""


def allowed_points(
    prior: Prior, points: Tensor, x: Tensor | None, people: np.ndarray | None, shared: Shared
) -> Tensor:
    """Return `points`, (M, D), itself if the site's policy allows them, and else ones that it does.

    Args:
        x: The site's inputs, (N, D), if it has them at hand.
        people: Whose each row is, (N,).
    """
    policy = shared.policy
    if x is None or people is None:
        return points if policy.min_rows == 1 else _blurred(prior, points, shared)
    if (most := policy._most_parameters(int(people.max()) + 1)) < len(points):
        shared.changes.append(f"Thinned {len(points)} inducing points to {int(most)}.")
        points = points[most_informative(prior, points, points.new_ones(len(points)), int(most))]
    is_row, is_close = _at_rows(points, x)
    if policy.min_rows == 1:
        _warn(is_row, is_close)
        return points
    scale = lengthscales(prior, x[:: -(-len(x) // _REFERENCE_ROWS)]).clamp_min(1e-300)
    squares, rows = _nearest_people(
        (points - x[0]) / scale, (x - x[0]) / scale, people, policy.min_rows
    )
    # A point at an input that enough people share says nothing of any one of them.
    is_shared = (x[rows] == x[rows[:, :1]]).all(2).all(1)
    is_lonely = (squares[:, 0] < _ONE_DOMINATES) & (squares[:, -1] - squares[:, 0] > _ONE_DOMINATES)
    if not (moves := (is_row | is_close | is_lonely) & ~is_shared).any():
        return points
    shared.changes.append(
        f"Moved {int(moves.sum())} of {len(points)} inducing points, each from a row to an average "
        f"of {policy.min_rows}."
    )
    # The weights differ, since among evenly spaced rows the plain mean is the middle one.
    weights = 1 + points.new_tensor(_secret_random(x).random((*rows.shape, 1)))
    return torch.where(moves[:, None], (weights * x[rows]).sum(1) / weights.sum(1), points)


def _blurred(prior: Prior, points: Tensor, shared: Shared) -> Tensor:
    """Without the rows, any point may be one."""
    shared.changes.append(f"Blurred all {len(points)} inducing points, as no rows were given.")
    scale = lengthscales(prior, points)
    random = _secret_random(points)
    shifts = points.new_tensor(random.normal(size=points.shape))
    # In one dimension, a fixed length would leave only two places for the row.
    lengths = points.new_tensor(random.uniform(0.5, 1.5, (len(points), 1))) * _BLUR
    return points + lengths * scale * shifts / shifts.norm(dim=1, keepdim=True)


def _secret_random(values: Tensor) -> np.random.Generator:
    """Draw the same at every request, so that repeats cannot be averaged, from a hidden seed."""
    digest = hashlib.sha256(values.numpy(force=True).tobytes()).digest()
    return np.random.default_rng(int.from_bytes(digest))


def _nearest_people(
    points: Tensor, x: Tensor, people: np.ndarray, count: int
) -> tuple[Tensor, Tensor]:
    """Return the nearest row of each of a point's nearest people: squared distances and rows."""
    owner, squares, rows = torch.from_numpy(people).to(x.device), [], []
    for part in points.split(max(CHUNK**2 // len(x), 1)):
        distances, found = torch.cdist(part, x), []
        for _ in range(count):
            found.append(distances.min(1))
            distances = distances.masked_fill(owner == owner[found[-1].indices, None], torch.inf)
        squares.append(torch.stack([each.values for each in found], 1) ** 2)
        rows.append(torch.stack([each.indices for each in found], 1))
    return torch.cat(squares), torch.cat(rows)


def _at_rows(points: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Mark the points, (M,), that are rows, and those that single one out if too many do.

    A point singles a row out if it is much nearer to it than to the next row. Some do by chance,
    and the rows themselves, each left out in turn, show how many.
    """
    x = torch.from_numpy(np.unique(x.numpy(force=True), axis=0)).to(x)
    centre, spread = x.mean(0), x.std(0, correction=0)
    tolerance = 1e-4 * spread + 1e-6 * x.abs().amax(0) + 1e-300
    is_row = _nearest(points / tolerance, x / tolerance, 1, torch.inf)[:, 0] < 1
    if len(x) * _RARE < 1:
        return is_row, is_row
    points, x = ((each - centre) / (spread + tolerance) for each in (points, x))
    _, first, second = _nearest(x[:: -(-len(x) // _REFERENCE_ROWS)], x, 3).T
    nearest, following = _nearest(points, x, 2).T
    # Far from all the rows, the nearest of them gives nothing away.
    is_close = (nearest / following < (first / second).quantile(_RARE)) & (nearest < first.median())
    is_close |= is_row
    is_chance = bdtrc(int(is_close.sum()) - 1, len(points), _RARE) >= _FALSE_ALARMS
    return is_row, is_row if is_chance else is_close


def _warn(is_row: Tensor, is_close: Tensor) -> None:
    if count := int(is_close.sum()):
        verb = "are" if count == is_row.sum() else "have barely left"
        warnings.warn(
            f"{count} of this model's {len(is_row)} inducing points {verb} rows of its training "
            "inputs, and will be sent to the server. The fused GP may hold them too. Start them "
            "elsewhere, or fuse GPClients under the default Policy, which moves them.",
            PrivacyWarning,
            stacklevel=5,
        )


def _nearest(points: Tensor, x: Tensor, count: int, norm: float = 2) -> Tensor:
    """Return each point's distances to its nearest rows, (M, count)."""
    found = points.new_full((len(points), count), torch.inf)
    for rows in x.split(CHUNK):
        distances = torch.cat([found, torch.cdist(points, rows, p=norm)], dim=1)
        found = distances.topk(count, largest=False).values
    return found
