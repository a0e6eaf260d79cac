"""One metric of several methods, along a swept setting."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

_MARKERS = "o+sDv^"


def plot_sweep(
    settings: Sequence[float],
    curves: Mapping[str, ArrayLike],
    *,
    xlabel: str,
    ylabel: str,
    title: str = "",
) -> Figure:
    """Draw each method's mean, in a band of one standard error.

    Args:
        settings: The P swept values.
        curves: Each method's values, (repetitions, P). The first method is drawn on top.
    """
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel, title=title)
    for number, (method, curve) in enumerate(curves.items()):
        values, marker = np.asarray(curve), _MARKERS[number % len(_MARKERS)]
        mean = values.mean(0)
        # Hollow markers of different shapes keep methods that tie visible.
        (line,) = axes.plot(settings, mean, marker=marker, fillstyle="none", label=method)
        line.set(markersize=11 if marker == "+" else 7, zorder=10 - number)
        if len(values) > 1:
            error = values.std(0, ddof=1) / np.sqrt(len(values))
            band = axes.fill_between(settings, mean - error, mean + error, color=line.get_color())
            band.set(alpha=0.15, linewidth=0)
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure
