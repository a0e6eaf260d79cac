"""Noticing inducing points that give training rows away."""

import warnings

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor

from torch_spahm.gp._maths.posterior import CHUNK

_REFERENCE_ROWS = 400
_RARE = 0.05
_FALSE_ALARMS = 1e-4


class PrivacyWarning(UserWarning):
    """A client is about to send inducing points that are, or all but are, its training inputs."""


def warn_of_raw_rows(points: Tensor, x: Tensor) -> None:
    """Warn if any of `points` (M, D) is a row of `x` (N, D), or if too many single one out.

    A point singles a row out if it is much nearer to it than to the next row. Some do by chance,
    and the rows themselves, each left out in turn, show how many.
    """
    x = torch.from_numpy(np.unique(x.numpy(force=True), axis=0)).to(x)
    centre, spread = x.mean(0), x.std(0, correction=0)
    tolerance = 1e-4 * spread + 1e-6 * x.abs().amax(0) + 1e-300
    is_row = _nearest(points / tolerance, x / tolerance, 1, torch.inf)[:, 0] < 1
    count, verb = int(is_row.sum()), "are"
    if len(x) * _RARE >= 1:
        points, x = ((each - centre) / (spread + tolerance) for each in (points, x))
        _, first, second = _nearest(x[:: -(-len(x) // _REFERENCE_ROWS)], x, 3).T
        nearest, following = _nearest(points, x, 2).T
        # Far from all the rows, the nearest of them gives nothing away.
        close = (nearest / following < (first / second).quantile(_RARE)) & (
            nearest < first.median()
        )
        found = int((close | is_row).sum())
        if found > count and bdtrc(found - 1, len(points), _RARE) < _FALSE_ALARMS:
            count, verb = found, "have barely left"
    if count:
        warnings.warn(
            f"{count} of this model's {len(points)} inducing points {verb} rows of its training "
            "inputs, and will be sent to the server. Start them elsewhere, such as on a grid or at "
            "averages of rows.",
            PrivacyWarning,
            stacklevel=4,
        )


def _nearest(points: Tensor, x: Tensor, count: int, norm: float = 2) -> Tensor:
    """Return each point's distances to its nearest rows, (M, count)."""
    found = points.new_full((len(points), count), torch.inf)
    for rows in x.split(CHUNK):
        distances = torch.cat([found, torch.cdist(points, rows, p=norm)], dim=1)
        found = distances.topk(count, largest=False).values
    return found
