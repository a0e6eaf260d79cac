"""One day's temperatures across the country, as read and as predicted."""

from collections.abc import Mapping

import numpy as np
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.figure import Figure

from torch_spahm.plots._usa import Map


def plot_day(
    stations: np.ndarray, yesterday: np.ndarray, temperatures: Mapping[str, np.ndarray], title: str
) -> Figure:
    """Draw a row for each of `temperatures`, (S,): its values, and its change from `yesterday`.

    The first is the readings, which set the colour scales. `stations` is (S, 2).
    """
    figure = Figure(figsize=(12, 3.3 * len(temperatures) + 1), layout="constrained")
    figure.suptitle(title, parse_math=False, fontweight="bold")
    columns = figure.subplots(len(temperatures), 2, squeeze=False).T
    read = next(iter(temperatures.values()))
    reach = np.quantile(abs(read - yesterday), 0.99)
    views = [
        ("Temperature (°F)", 0, Normalize(*np.quantile(read, [0.01, 0.99])), "turbo"),
        ("Change since the day before (°F)", yesterday, CenteredNorm(0, reach), "RdBu_r"),
    ]
    size = float(np.clip(40_000 / len(stations), 14, 60))
    for column, (label, baseline, scale, colours) in zip(columns, views, strict=True):
        for axes, (name, values) in zip(column, temperatures.items(), strict=True):
            error = np.sqrt(np.mean((values - read) ** 2))
            panel = Map(axes, stations, name if values is read else f"{name}: RMSE {error:.2f} °F")
            dots = panel.dots(stations, c=values - baseline, s=size, norm=scale, cmap=colours)
        figure.colorbar(dots, ax=list(column), label=label, location="bottom", shrink=0.7, pad=0.01)
    return figure
