"""Sequences as strips of colour, one strip for each way of labelling them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from torch_spahm.errors import InputError

_GREYS = (0.25, 0.85, 0.55, 0.05, 0.7, 0.4)


def plot_segmentations(
    paths: Mapping[str, Mapping[str, Any]], names: Sequence[str], *, title: str = ""
) -> Figure:
    """Draw a panel for each sequence, with a strip for each of its paths.

    Args:
        paths: By the sequence's title and then the strip's, (T,) integer states.
        names: The names of the states from 0 up. Other states, such as -1, are shades of grey.
        title: Goes above the figure.
    """
    if not paths or not all(paths.values()):
        raise InputError("Expected at least one sequence, each with a path to draw.")
    columns = min(len(paths), 2)
    rows = -(-len(paths) // columns)
    height = rows * (0.6 + 0.22 * max(map(len, paths.values()))) + 1.1
    figure = Figure(figsize=(11, height), layout="constrained")
    figure.suptitle(title, parse_math=False, fontweight="bold")
    panels = figure.subplots(rows, columns, squeeze=False).T.ravel()
    colours, any_unnamed = _colours(len(names)), False
    for axes, (heading, strips) in zip(panels, paths.items(), strict=False):
        if len(lengths := {len(path) for path in strips.values()}) > 1:
            raise InputError(f"{heading}: expected paths of one length, got {sorted(lengths)}.")
        states = np.array([np.asarray(path) for path in strips.values()], dtype=np.int64)
        named = (states >= 0) & (states < len(names))
        any_unnamed |= not named.all()
        image = np.repeat(np.take(_GREYS, states, mode="wrap")[..., None], 3, axis=2)
        image[named] = colours[states[named]]
        axes.imshow(image, aspect="auto", interpolation="nearest")
        for edge in range(1, len(strips)):
            axes.axhline(edge - 0.5, color="white", linewidth=2)
        axes.set_yticks(range(len(strips)), list(strips), parse_math=False)
        axes.set_title(heading, parse_math=False, fontsize=10, loc="left")
        axes.tick_params(labelsize=8, left=False)
        axes.spines[:].set_visible(False)
    for axes in panels[len(paths) :]:
        axes.remove()
    figure.axes[-1].set_xlabel("frame", fontsize=8)
    keys = [Patch(color=colour, label=name) for colour, name in zip(colours, names, strict=True)]
    keys += [Patch(color="0.55", label="other states (greys)")] * any_unnamed
    legend = figure.legend(handles=keys, loc="outside lower center", ncols=7, fontsize=8)
    legend.set_frame_on(False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _colours(count: int) -> np.ndarray:
    """Return (count, 3) colours, none of them grey: the strong ones first, then the pale."""
    if count > 18:
        return colormaps["turbo"](np.linspace(0.05, 0.95, count))[:, :3]
    strong = np.delete(np.arange(0, 20, 2), 7)
    return colormaps["tab20"](np.append(strong, strong + 1)[:count])[:, :3]
