"""The beta-process HMM: its sampler's progress, and which sequence uses which behaviour."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def plot_traces(traces: Mapping[str, Mapping[str, np.ndarray]], monitored: str) -> Figure:
    """Draw each `BPHMM.trace`, of one chain, against time. `monitored` names what was monitored."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    for name, trace in traces.items():
        seen = np.isfinite(trace["monitor"])
        left.plot(trace["seconds"], trace["log_joint"], linewidth=1)
        right.plot(trace["seconds"][seen], trace["monitor"][seen], linewidth=1, label=name)
    # The start is far below all else, and would flatten the curves.
    levels = [np.percentile(trace["log_joint"], [5, 100]) for trace in traces.values()]
    margin = 1 + np.ptp(levels) / 20
    left.set_ylim(np.min(levels) - margin, np.max(levels) + margin)
    left.set(xlabel="CPU seconds", ylabel="Log joint probability")
    right.set(xlabel="CPU seconds", ylabel=monitored, ylim=(0, None))
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    return figure


def plot_behaviours(
    labellings: Mapping[str, np.ndarray], sequences: Any, names: Sequence[str]
) -> Figure:
    """Draw, for each labelling, the share of each sequence's frames that each behaviour holds.

    Args:
        labellings: By title, (T,) states. Those from 0 up have `names`; negative ones have none.
        sequences: (T,) the name of each frame's sequence.
        names: The states' names.
    """
    titles, owners = np.unique(sequences, return_inverse=True)
    figure = Figure(figsize=(10, 2.2 + 0.25 * len(titles)), layout="constrained")
    panels = figure.subplots(1, len(labellings), sharey=True, squeeze=False)[0]
    for axes, (title, states) in zip(panels, labellings.items(), strict=True):
        extra, columns = np.unique(states[states < 0]), states.copy()
        columns[states < 0] = len(names) + extra.searchsorted(states[states < 0])
        shares = np.zeros((len(titles), len(names) + len(extra)))
        np.add.at(shares, (owners, columns), 1 / np.bincount(owners)[owners])
        image = axes.imshow(
            np.ma.masked_equal(shares, 0), "viridis_r", vmin=0, vmax=0.5, aspect="auto"
        )
        ticks = [*names, *["other"] * len(extra)]
        axes.set_xticks(range(len(ticks)), ticks, rotation=90, fontsize=8, parse_math=False)
        axes.set_yticks(range(len(titles)), titles, fontsize=8, parse_math=False)
        axes.set_title(title, fontsize=10, parse_math=False)
    figure.colorbar(image, ax=panels, extend="max", label="Share of the sequence")
    return figure
