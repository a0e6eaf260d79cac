"""A map of the United States, with Alaska and Hawaii inset. The stations draw the country."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection

# West, east, south and north, in degrees; and where the inset goes, in shares of the map.
_INSETS = [
    ((-190, -129, 50, 73), (0.0, 0.0, 0.24, 0.24)),
    ((-161, -154, 18, 23), (0.25, 0.0, 0.12, 0.14)),
]
_ROOM_BELOW = 0.14  # of the height, so that the insets cover no station


class Map:
    """Lays out `axes` for these `stations`, (S, 2) longitudes and latitudes."""

    def __init__(self, axes: Axes, stations: np.ndarray, heading: str) -> None:
        self.axes, self._panels = axes, [axes]
        axes.set_title(heading, parse_math=False, fontsize=11)
        east, north = stations.T
        inside = [
            (w < east) & (east < e) & (s < north) & (north < n) for (w, e, s, n), _ in _INSETS
        ]
        is_main = ~np.any(inside, axis=0)
        if not is_main.any():
            is_main, inside = ~is_main, []
        for members, (_, place) in zip(inside, _INSETS, strict=False):
            if members.any():
                self._panels.append(axes.inset_axes(place))
                _frame(self._panels[-1], stations[members], 0)
        _frame(axes, stations[is_main], _ROOM_BELOW * (len(self._panels) > 1))

    def dots(self, places: Any, **style: Any) -> PathCollection:
        east, north = np.asarray(places).T
        return [each.scatter(east, north, linewidths=0, **style) for each in self._panels][0]  # noqa: RUF015


def _frame(axes: Axes, stations: np.ndarray, below: float) -> None:
    (west, south), (east, north) = stations.min(0) - 1, stations.max(0) + 1
    axes.set(xlim=(west, east), ylim=(south - below * (north - south), north), xticks=[], yticks=[])
    axes.set_aspect(1 / np.cos(np.radians((south + north) / 2)))
    axes.spines[:].set_color("0.8")
