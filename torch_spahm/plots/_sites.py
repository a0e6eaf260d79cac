"""Each site's score alone, fused and personal, and its gain."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from torch_spahm.plots._sharing import _shortened

_MOST_NAMES = 60
_STYLES: dict[str, dict[str, Any]] = {
    "local": {"label": "alone", "marker": "o", "facecolors": "white", "edgecolors": "C1"},
    "fused": {"label": "fused", "marker": "|", "color": "black", "s": 80},
    "personal": {"label": "personal", "marker": "o", "color": "C0"},
}


def plot_sites(
    names: Sequence[str], scores: Mapping[str, np.ndarray], xlabel: str, title: str
) -> Figure:
    """Draw a row for each of `names`, the last of which stands for all the sites.

    `scores` has a value a row for each method, and for ``"gain"`` and its ``"margin"``.
    """
    labels, rows = [*map(_shortened, names)], np.append(np.arange(len(names) - 1), len(names) - 0.5)
    figure = Figure(figsize=(9, 1.9 + 0.22 * min(len(labels), _MOST_NAMES)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    methods = [method for method in _STYLES if method in scores]
    left.hlines(rows, scores["local"], scores[methods[-1]], color="0.75", zorder=0)
    for method in methods:
        left.scatter(scores[method], rows, **_STYLES[method])
    right.axvline(0, color="0.75", linewidth=0.8)
    right.errorbar(scores["gain"], rows, xerr=scores["margin"], fmt="o", markersize=4, linewidth=1)
    shown = slice(None if len(labels) <= _MOST_NAMES else -1, None)
    left.set_yticks(rows[shown], labels[shown], parse_math=False, fontsize=9)
    left.set_ylim(rows[-1] + 0.7, -1.2 if len(names) == 1 else -0.7)
    for axes, label in ((left, xlabel), (right, "Gain over alone, with 95% interval")):
        axes.axhline(len(names) - 1.25, color="0.85", linewidth=0.8)
        axes.set_xlabel(label, parse_math=False, fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure
