"""Maps of a federation of states."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from torch_spahm.errors import InputError
from torch_spahm.plots._usa import Map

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

    def add_map(heading: str) -> Map:
        panel = Map(figure.add_subplot(rows, columns, len(figure.axes) + 1), everywhere, heading)
        panel.dots(everywhere, s=7, color="0.85", label="station")
        return panel

    if local_points is not None:
        total = sum(map(len, local_points.values()))
        panel = add_map(f"{total:,} local inducing points, coloured by state")
        for number, points in enumerate(local_points.values()):
            colour = colormaps["tab10"](number % 10)
            panel.dots(points, s=5, color=colour)
    if fused_points is not None:
        panel = add_map(f"{len(fused_points):,} fused inducing points")
        panel.dots(fused_points, s=8, color="navy", label="fused")
        panel.axes.legend(loc="lower right", frameon=False, fontsize=9, markerscale=2)
    if errors:
        _draw_errors(figure, {add_map(name): each for name, each in errors.items()}, stations)
    return figure


def _draw_errors(
    figure: Figure, maps: Mapping[Map, Mapping[str, float]], stations: Mapping[str, Any]
) -> None:
    values = [value for errors in maps.values() for value in errors.values() if value > 0]
    scale = LogNorm(0.98 * min(values, default=1), 1.02 * max(values, default=1))
    for panel, errors in maps.items():
        places = np.concatenate([np.asarray(stations[state]) for state in errors])
        shades = np.repeat(list(errors.values()), [len(stations[state]) for state in errors])
        dots = panel.dots(places, c=shades, s=10, norm=scale, cmap="plasma")
    bar = figure.colorbar(
        dots, ax=[m.axes for m in maps], label="RMSE (°F)", shrink=0.8, format="%.3g"
    )
    bar.set_ticks(LogLocator(subs=(1, 1.5, 2, 3, 4, 5, 6, 8)))
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
