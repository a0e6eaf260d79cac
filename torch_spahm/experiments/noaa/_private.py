"""The study under differential privacy."""

import torch
from torch import Tensor

from torch_spahm.experiments.noaa._framing import season
from torch_spahm.experiments.noaa._task import FEATURES, Rows

# From an atlas and an almanac, and not from the rows: the season, degrees, metres and °F.
_BOUNDS = ((-1, 1), (-1, 1), (18, 72), (-180, -66), (0, 3000), (-20, 100))
_CHANGE, _TEMPERATURE = (-25, 25), _BOUNDS[-1]


def seasonal(rows: Rows, lag: bool) -> tuple[Tensor, Tensor]:
    """Return inputs and targets. Noise hides a day's weather, so the season replaces the date."""
    place = rows.x[:, FEATURES.index("latitude") :]
    return torch.cat([season(rows), place], dim=1), rows.y - lag * rows.previous


def public_bounds(lag: bool) -> tuple[Tensor, tuple[float, float]]:
    """Return the bounds of those inputs, (2, D), and of the target."""
    bounds = torch.tensor(_BOUNDS if lag else _BOUNDS[:-1], dtype=torch.float64)
    return bounds.T, _CHANGE if lag else _TEMPERATURE
