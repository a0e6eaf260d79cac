"""Which inputs matter, and how. It is read from the shared model alone, and takes no rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torch_spahm.gp._layers.links import Warp
from torch_spahm.gp._layers.shared import SharedGP
from torch_spahm.gp._maths.linalg import cholesky, solve_lower
from torch_spahm.plots._inputs import Curve
from torch_spahm.tables._encoding import Column, Encoding
from torch_spahm.tables._supervised import Z95, target_of

_DRAWS = 128
_WIDE = 2.5**2  # a slope's variance, in standard deviations of the target or in log odds
_GRID = np.linspace(-2, 2, 13)  # in standard deviations. The table compares -1 with 1
_CYCLES = {365: "year", 7: "week", 1: "day"}


@dataclass(frozen=True)
class _Sweep:
    """One input at G values, each with a `share` of the rows, compared with the value `base`.

    Attributes:
        columns: (K,) the encoded inputs that it sets to `settings`, (G, K).
        ticks: (G,) labels, or numbers or dates along an axis.
        listed: The values that the table has a row for.
    """

    name: str
    columns: np.ndarray
    settings: np.ndarray
    ticks: np.ndarray
    share: np.ndarray
    base: int
    listed: list[int]


def influence(model: SharedGP, encoding: Encoding) -> tuple[pd.DataFrame, list[Curve]]:
    """Return the table and the curves of the inputs' partial dependence, the strongest first."""
    x, classes = model.draws(_DRAWS), target_of(encoding).levels[-len(model.link) :]
    unit = 1.0
    if isinstance(model.link, Warp):  # the warp's mean slope takes an effect to the target's units
        latent = model.mean(x)
        slopes = (model.link.inverse(latent + 1e-4) - model.link.inverse(latent)) / 1e-4
        unit = target_of(encoding).scale * float(slopes.mean())
    rows, curves, (weights, root) = [], [], _unshrunk(model)
    for sweep in _sweeps(encoding, model.features.centre.numpy()):
        inputs = x.repeat(len(sweep.settings), 1, 1)
        inputs[..., sweep.columns] = torch.from_numpy(sweep.settings)[:, None]
        features = torch.stack([model.features(each).mean(0) for each in inputs])
        contrasts = unit * (features - features[sweep.base])
        means = (weights @ contrasts.T).numpy()
        reaches = Z95 * (contrasts @ root).norm(dim=2).numpy()
        shrunk = (model.weights.mean @ contrasts.T).numpy()  # so that noise does not rank high
        for label, mean, reach, used in zip(classes or [""], means, reaches, shrunk, strict=True):
            spread = float(np.cov(used, aweights=sweep.share.clip(1e-9), ddof=0) ** 0.5)
            band = np.stack([mean, mean - reach, mean + reach])
            band = np.exp(band) if classes else band
            name = f"{sweep.name} (for {label})" if len(classes) > 1 else sweep.name
            curves.append((spread, Curve(name, sweep.ticks, *band)))
            for at in sweep.listed:
                change = " to ".join(_shown(sweep.ticks[each]) for each in (sweep.base, at))
                rows.append((name, change, *band[:, at], spread))
    table = pd.DataFrame(
        rows, columns=["input", "change", "effect", "lower", "upper", "importance"]
    )
    table = table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)
    return table, [curve for _, curve in sorted(curves, key=lambda each: -each[0])]


def _unshrunk(model: SharedGP) -> tuple[Tensor, Tensor]:
    """Return the weights' mean and root under a wide prior on the slopes, by Woodbury's identity.

    Shrinking helps to predict, but the rows chose its strength and the kernel's direction, so
    intervals that took those as given would be too narrow.
    """
    (mean, root, variances, _), line = model.weights, slice(1, 1 + len(model.features.centre))
    narrow = variances[:, line]
    removed = 1 / narrow - 1 / (narrow + _WIDE)
    cross = root[:, line] @ root.mT
    lower = cholesky(torch.diag_embed(1 / removed) - cross[..., line])
    added = solve_lower(lower, cross).mT
    move = added @ solve_lower(lower, mean[:, line, None])
    return mean + move[..., 0], torch.cat([root, added], 2)


def _sweeps(encoding: Encoding, centre: np.ndarray) -> Iterator[_Sweep]:
    first = 0
    for column in encoding.features:
        own = first + np.arange(column.width)
        first += column.width
        if len(column.levels) > 1:
            ticks, others = np.array(column.levels), [*range(1, len(own))]
            yield _Sweep(column.name, own, np.eye(len(own)), ticks, centre[own], 0, others)
        elif column.levels:
            ticks, share = (
                np.array(["other", *column.levels]),
                np.append(1 - centre[own], centre[own]),
            )
            yield _Sweep(column.name, own, np.array([[0.0], [1.0]]), ticks, share, 0, [1])
        elif column.is_flag:
            settings = (np.array([[0.0], [1.0]]) - column.mean) / column.scale
            share = np.array([1 - column.mean, column.mean])
            yield _Sweep(column.name, own[:1], settings, np.array(["0", "1"]), share, 0, [1])
        else:
            yield from _along(column, own)


def _along(column: Column, own: np.ndarray) -> Iterator[_Sweep]:
    grid = _GRID * (3**0.5 / 2 if column.kind == "date" else 1)  # where evenly spread times end
    name, ticks = column.name, column.mean + column.scale * grid
    if column.kind == "logarithm":
        ticks = np.exp(ticks)
    if column.is_calendar:
        ticks = np.datetime64("1970-01-01") + ticks.astype("timedelta64[D]")
    elif column.kind == "date":
        name, ticks = f"{name}, in hours", 24 * ticks
    yield _Sweep(name, own[:1], grid[:, None], ticks, np.exp(-(_GRID**2) / 2), 3, [9])
    for at, period in enumerate(column.periods):
        # Day 4 after 1970 was a Monday.
        ticks = np.arange(7.0) if period == 7 else np.arange(12) * period / 12
        angles = 2 * np.pi * (ticks + 4 * (period == 7)) / period
        name, pair = (
            f"{column.name}, within the {_CYCLES[int(period)]}",
            own[[1 + at, 1 + len(column.periods) + at]],
        )
        labels = {
            7: "Mon Tue Wed Thu Fri Sat Sun",
            365: "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec",
        }
        shown = np.array(labels[int(period)].split()) if period > 1 else 24 * ticks
        settings = np.column_stack([np.sin(angles), np.cos(angles)])
        others = [2, 5] if period == 7 else [3, 6, 9]  # one alone can miss a cycle's whole swing
        yield _Sweep(name, pair, settings, shown, np.ones(len(ticks)), 0, others)


def _shown(tick: object) -> str:
    if not isinstance(tick, float):
        return str(tick)
    return format(float(f"{tick:.4g}"), ",.10g" if abs(tick) >= 1e4 else "g")  # it may be a year
