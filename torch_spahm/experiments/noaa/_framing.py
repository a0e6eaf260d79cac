"""What the methods beyond the paper's are given to learn from, and what they predict."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_spahm.experiments.noaa._scores import Prediction, Predictor
from torch_spahm.experiments.noaa._task import FEATURES, Rows

_DAY, _MONTH, _YEAR = map(FEATURES.index, ("day", "month", "year"))
# A day's change is twice as large in late January as in late July. On the training rows of 2022,
# of 2023 and of both, the logarithm of its size has these weights on the season, to within 0.03.
_SPREAD = (0.17, 0.33)
# All of a day's rows share its weather, which a free kernel takes for the climate. So these are the
# shortest lengthscales, for the season, the year, degrees, metres and °F, and the kernel may vary
# no more than the change does. On four years that end in February, April, July and October, the
# error is level for a variance from 3 to 100, and for a place's lengthscales 2.5 times as long.
_LEAST_LENGTHSCALES = (7.0, 7.0, 0.0, 20.0, 20.0, 5000.0, 40.0)
_MOST_VARIANCE = 30.0


@dataclass(frozen=True)
class Framing:
    """Inputs that keep the paper's columns for the place, and the change since yesterday.

    Attributes:
        lag: Whether yesterday's temperature may be used. Without it the target is the temperature.
        is_forecast: Whether the test days are new. Then the date, which finds a known day's
            weather, gives way to the season, as a sine and a cosine, and the change is divided by
            its usual size in that season.
        nearby: Whether yesterday's changes at nearby stations are inputs too.
    """

    lag: bool
    is_forecast: bool
    nearby: bool = False

    def __call__(self, rows: Rows) -> Rows:
        level, scale = self._units(rows)
        x = rows.x
        if self.is_forecast:
            x = torch.cat([season(rows), 0 * x[:, [_YEAR]], x[:, _YEAR + 1 :]], dim=1)
        if self.nearby:
            assert rows.nearby is not None
            x = torch.cat([x, rows.nearby / scale[:, None]], dim=1)
        return Rows(x, (rows.y - level) / scale, (rows.previous - level) / scale)

    def restored(self, predict: Predictor) -> Predictor:
        """Make a predictor of framed rows one of temperatures."""

        def temperatures(rows: Rows) -> Prediction:
            (mean, variance), (level, scale) = predict(self(rows)), self._units(rows)
            return Prediction(level + scale * mean, scale**2 * variance)

        return temperatures

    def limits(self, width: int) -> dict[str, Any]:
        """Return the constraints on a GP's kernel, as `fit_sparse_gp` takes them."""
        if not self.is_forecast:
            return {}
        known = _LEAST_LENGTHSCALES if self.lag else _LEAST_LENGTHSCALES[:2]
        least = [*known, *[0.0] * (width - len(known))]
        most = _MOST_VARIANCE if self.lag else math.inf
        return {"min_lengthscales": least, "max_outputscale": most}

    def _units(self, rows: Rows) -> tuple[Tensor, Tensor]:
        is_scaled = self.lag and self.is_forecast
        return self.lag * rows.previous, (
            is_scaled * season(rows) @ rows.x.new_tensor(_SPREAD)
        ).exp()


def season(rows: Rows) -> Tensor:
    """Return the sine and cosine of the time of year, (N, 2), to within two days."""
    angle = 2 * math.pi * ((rows.x[:, _MONTH] - 1) / 12 + (rows.x[:, _DAY] - 1) / 365)
    return torch.stack([angle.sin(), angle.cos()], dim=1)
