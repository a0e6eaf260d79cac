"""Maps of a federation of states. The stations themselves draw the country."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from torch_spahm.errors import InputError

_PANEL_INCHES = (6.0, 3.7)


def plot_fusion_map(
    stations: Mapping[str, Any],
    *,
    local_points: Mapping[str, Any] | None = None,
    fused_points: Any = None,
    errors: Mapping[str, Mapping[str, float]] | None = None,
    title: str = "",
) -> Figure:
    """Draw a map for each of the local points, the fused points and each set of errors.

    Args:
        stations: Each state's stations, as (S, 2) longitudes and latitudes.
        local_points: Each state's inducing points, likewise.
        fused_points: The fused inducing points, (L, 2).
        errors: For each map's title, each state's RMSE in °F. All share one colour scale.
        title: Goes above the figure.
    """
    errors = errors or {}
    count = (local_points is not None) + (fused_points is not None) + len(errors)
    if not count:
        raise InputError("Expected local_points, fused_points or errors to draw, got none.")
    columns, rows = min(count, 2), (count + 1) // 2
    size = (columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1] + 0.5)
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, parse_math=False, fontweight="bold")
    everywhere = np.concatenate([np.asarray(places) for places in stations.values()])

    def add_map(heading: str) -> Axes:
        first = figure.axes[0] if figure.axes else None
        axes = figure.add_subplot(rows, columns, len(figure.axes) + 1, sharex=first, sharey=first)
        axes.set_title(heading, parse_math=False, fontsize=11)
        axes.set_aspect(1 / np.cos(np.radians(everywhere[:, 1].mean())))
        axes.xaxis.set_major_formatter(lambda east, _: _degrees((east + 180) % 360 - 180, "EW"))
        axes.yaxis.set_major_formatter(lambda north, _: _degrees(north, "NS"))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        _dots(axes, everywhere, s=7, color="0.85", label="station")
        return axes

    if local_points is not None:
        total = sum(map(len, local_points.values()))
        axes = add_map(f"{total:,} local inducing points, coloured by state")
        for number, points in enumerate(local_points.values()):
            colour = colormaps["tab10"](number % 10)
            _dots(axes, points, s=5, color=colour)
    if fused_points is not None:
        axes = add_map(f"{len(fused_points):,} fused inducing points")
        _dots(axes, fused_points, s=8, color="navy", label="fused")
        axes.legend(loc="upper right", frameon=False, fontsize=9, markerscale=2)
    if errors:
        _draw_errors(figure, {add_map(name): each for name, each in errors.items()}, stations)
    return figure


def _draw_errors(
    figure: Figure, maps: Mapping[Axes, Mapping[str, float]], stations: Mapping[str, Any]
) -> None:
    values = [value for errors in maps.values() for value in errors.values() if value > 0]
    scale = LogNorm(0.98 * min(values, default=1), 1.02 * max(values, default=1))
    for axes, errors in maps.items():
        places = np.concatenate([np.asarray(stations[state]) for state in errors])
        shades = np.repeat(list(errors.values()), [len(stations[state]) for state in errors])
        dots = _dots(axes, places, c=shades, s=10, norm=scale, cmap="plasma")
    bar = figure.colorbar(dots, ax=list(maps), label="RMSE (°F)", shrink=0.8, format="%.3g")
    bar.set_ticks(LogLocator(subs=(1, 1.5, 2, 3, 4, 5, 6, 8)))
    bar.ax.yaxis.set_minor_formatter(NullFormatter())


def _dots(axes: Axes, places: Any, **style: Any) -> PathCollection:
    east, north = np.asarray(places).T
    return axes.scatter(east, north, linewidths=0, **style)


def _degrees(value: float, sides: str) -> str:
    return f"{abs(value):g}°{sides[int(value < 0)]}"
