"""Each site's score alone, fused and pooled."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from torch_spahm.plots._sharing import _shortened

_MOST_NAMES = 60
_STYLES = {
    "local": {"label": "alone", "marker": "o", "facecolors": "white", "edgecolors": "C1"},
    "fused": {"label": "fused", "marker": "o", "color": "C0"},
    "pooled": {"label": "pooled", "marker": "|", "color": "black", "s": 150},
}


def plot_sites(
    names: Sequence[str],
    scores: Mapping[str, np.ndarray],
    overall: Mapping[str, float],
    xlabel: str,
    title: str,
) -> Figure:
    """Draw a row for each site, and one for all together. `scores` has (sites,) values a method."""
    labels = [*map(_shortened, names), "all sites"]
    rows = np.append(np.arange(len(names)), len(names) + 0.5)
    values = {m: np.append(own, overall.get(m, np.nan)) for m, own in scores.items()}
    figure = Figure(figsize=(7, 1.9 + 0.22 * min(len(labels), _MOST_NAMES)), layout="constrained")
    axes = figure.add_subplot()
    axes.hlines(rows, values["local"], values["fused"], color="0.75", zorder=0)
    for method, own in values.items():
        axes.scatter(own, rows, **_STYLES[method])  # type: ignore[arg-type]
    shown = slice(None if len(labels) <= _MOST_NAMES else -1, None)
    axes.set_yticks(rows[shown], labels[shown], parse_math=False, fontsize=9)
    axes.set_ylim(rows[-1] + 0.7, -0.7)
    axes.axhline(len(names) - 0.25, color="0.85", linewidth=0.8)
    axes.set_xlabel(xlabel, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=11)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure
