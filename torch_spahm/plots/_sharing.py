"""Who shares what."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torch_spahm.errors import InputError
from torch_spahm.fusion import Fusion

_MOST_CELLS = 600
_MOST_NAMES = 40
_LONGEST_NAME = 32


def plot_sharing(fusion: Fusion, names: Sequence[str] | None = None) -> Figure:
    """Mark which client holds which global atom, under a count of each atom's holders.

    Args:
        names: One for each client, in input order. By default their positions.
    """
    num_clients, num_atoms = len(fusion.assignments), len(fusion.atoms)
    if names is not None and len(names) != num_clients:
        raise InputError(f"Expected a name for each of {num_clients} clients, got {len(names)}.")
    height = 1 + 0.18 * min(num_clients, _MOST_NAMES)
    figure = Figure(figsize=(8, height + 1.8), layout="constrained")
    top, grid = figure.subplots(2, sharex=True, height_ratios=[1, height])
    counts, right = fusion.counts.cpu().numpy(), max(num_atoms, 1) - 0.5
    top.stairs(counts, np.arange(num_atoms + 1) - 0.5, fill=True, color="0.6")
    top.set_title(f"Global atoms: {num_atoms:,}, of which {(counts > 1).sum():,} shared")
    top.set_ylabel("holders")
    top.spines[["top", "right"]].set_visible(False)

    extent = (-0.5, right, num_clients - 0.5, -0.5)
    shares = _shares_held(fusion)
    grid.imshow(shares, cmap="Blues", vmin=0, vmax=1.25, aspect="auto", extent=extent)
    grid.set(xlabel="global atom, the most shared first", ylabel="client")
    for axis in (top.yaxis, grid.xaxis, grid.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if num_clients <= _MOST_NAMES:
        labels = [_shortened(str(name)) for name in names or range(num_clients)]
        grid.set_yticks(range(num_clients), labels, parse_math=False, fontsize=9)
        grid.hlines(np.arange(num_clients - 1) + 0.5, -0.5, right, color="white", linewidth=1.5)
    if num_atoms <= 2 * _MOST_NAMES:
        grid.vlines(np.arange(num_atoms - 1) + 0.5, *extent[2:], color="white", linewidth=1.5)
    return figure


def _shares_held(fusion: Fusion) -> np.ndarray:
    """Return a clients-by-atoms picture, in which a large fusion's neighbours share a cell."""
    held = [assignment.cpu().numpy() for assignment in fusion.assignments]
    owners = np.repeat(np.arange(len(held)), list(map(len, held)))
    sizes = (len(held), max(len(fusion.atoms), 1))
    edges = [np.linspace(0, size, min(size, _MOST_CELLS) + 1).round() for size in sizes]
    marks = np.histogram2d(owners, np.concatenate(held), bins=edges)[0]
    return marks / np.outer(np.diff(edges[0]), np.diff(edges[1]))


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]
