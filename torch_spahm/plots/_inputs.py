"""How a prediction changes with each input, with 95% intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from torch_spahm.plots._sharing import _shortened

_MOST_PANELS, _ACROSS, _MOST_LABELS = 12, 4, 12


class Curve(NamedTuple):
    """An effect and its bounds at G `ticks`, which are labels, numbers or dates."""

    name: str
    ticks: np.ndarray
    effect: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def plot_inputs(curves: Sequence[Curve], ylabel: str, is_ratio: bool) -> Figure:
    """Draw the first of the `curves`, each in a panel, on one scale."""
    shown = curves[:_MOST_PANELS]
    across = min(len(shown), _ACROSS)
    down = -(-len(shown) // across)
    figure = Figure(figsize=(1.5 + 2.4 * across, 1 + 2.3 * down), layout="constrained")
    panels = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
    for axes, (name, ticks, effect, lower, upper) in zip(panels, shown, strict=False):
        axes.axhline(float(is_ratio), color="0.8", linewidth=0.8)
        if ticks.dtype.kind == "U":
            at, step = np.arange(len(ticks)), -(-len(ticks) // _MOST_LABELS)
            axes.errorbar(at, effect, [effect - lower, upper - effect], fmt="o", markersize=4)
            labels = [*map(_shortened, ticks[::step])]
            axes.set_xticks(at[::step], labels, parse_math=False, rotation=90 * (len(ticks) > 3))
            axes.set_xlim(-0.6, len(ticks) - 0.4)
        else:
            axes.plot(ticks, effect)
            axes.fill_between(ticks, lower, upper, alpha=0.25, linewidth=0)
            axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.set_title(name[:40], parse_math=False, fontsize=10)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels[len(shown) :]:
        axes.remove()
    if is_ratio:
        panels[0].set_yscale("log", base=2)
        panels[0].yaxis.set_major_formatter(
            FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:.2g}")
        )
        panels[0].yaxis.set_minor_formatter(NullFormatter())
    figure.supylabel(ylabel, parse_math=False, fontsize=10)
    figure.suptitle("The strongest inputs, with 95% intervals", fontsize=11)
    return figure
