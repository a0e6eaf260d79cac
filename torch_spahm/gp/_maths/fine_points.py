"""From rows to a client's points, and from all the clients' points to the layer's."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.linalg import lsqr
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.errors import UnmatchedWarning
from torch_spahm.families import Gaussian
from torch_spahm.fusion import fuse
from torch_spahm.gp._maths.fine_layer import FineLayer

_MOST_MATCHES = 3
_NEAR_ENOUGH = 1.15  # times the budget


def group(points: FineLayer, count: int, min_size: int = 1) -> Tensor:
    """Label the points, (L,), with at most `count` tight groups of `min_size` or more.

    A regression tree of the inputs on themselves makes the cut that tightens the groups most, again
    and again, and unlike k-means it can promise their size.
    """
    from sklearn.tree import DecisionTreeRegressor  # slow to import

    x, leaves = points.scaled(points.atoms).numpy(force=True), np.zeros(len(points))
    if count > 1:
        tree = DecisionTreeRegressor(
            max_leaf_nodes=count, min_samples_leaf=min_size, random_state=0
        )
        leaves = tree.fit(x, x, points.rows.numpy(force=True)).apply(x)
    return torch.from_numpy(np.unique(leaves, return_inverse=True)[1]).to(points.atoms.device)


def average(points: FineLayer, labels: Tensor) -> FineLayer:
    """Replace the points that share a label, (L,) from 0 with no gaps, by their rows' mean."""
    count = int(labels.max()) + 1
    rows = sum_by_label(points.rows, labels, count)
    shares = points.rows / rows[labels]
    atoms = sum_by_label(shares[:, None] * points.atoms, labels, count)
    values = sum_by_label(shares * points.values, labels, count)
    return replace(points, atoms=atoms, values=values, rows=rows)


def match(points: FineLayer, sizes: Sequence[int], radius: float, most: int, seed: int) -> Tensor:
    """Label as copies, (L,), the clients' points within `radius`, or what `most` labels need."""
    scaled = points.scaled(points.atoms)
    atoms = torch.cat([scaled, points.rows[:, None]], 1).split(list(sizes))
    if (count := len(points)) > most:
        gaps = points.tree.query(points.tree.data, [2])[0]
        radius = max(radius, float(np.quantile(gaps, 1 - most / count)))
    for _ in range(_MOST_MATCHES):
        with warnings.catch_warnings(action="ignore", category=UnmatchedWarning):  # a remote site
            fusion = fuse(atoms, family=_copies(scaled, points.rows, radius), seed=seed)
        before, count = count, len(fusion.counts)
        if count <= _NEAR_ENOUGH * most or before <= _NEAR_ENOUGH * count:
            break
        radius *= count / most
    labels = torch.cat(fusion.assignments)
    # A match never joins two points of one client, so sites that lie apart leave too many.
    return group(average(points, labels), most)[labels] if count > most else labels


def refitted(layer: FineLayer, local: FineLayer) -> FineLayer:
    """Move the layer's values so that it predicts the `local` points' rows, by least squares.

    An average is right at its own place only. Each value is held to it as firmly as by one row.
    """
    given, weight = layer.condition(local.atoms), local.rows.sqrt()
    count, width = given.rows.shape
    parts = (given.weights * weight[:, None]).ravel(), given.rows.ravel()
    entries, columns = (part.numpy(force=True) for part in parts)
    design = csr_array((entries, columns, width * np.arange(count + 1)), (count, len(layer)))
    misfit = (weight * (local.values - layer.mean(given))).numpy(force=True)
    change = layer.values.new_tensor(lsqr(design, misfit, damp=1.0)[0])
    return replace(layer, values=layer.values + change)


def _copies(scaled: Tensor, rows: Tensor, radius: float) -> Gaussian:
    """Return the family under which points, (L, D), within about `radius` are copies.

    Joining two points of average weight gains half the log of each column's ratio of prior to
    noise variance, and loses distance² / (4·noise). The noise is set to balance those at `radius`.
    """
    spread, noise = scaled.var(0, correction=0), radius**2
    for _ in range(5):
        gain = float((spread / (2 * noise)).log1p().sum()) / 2
        noise = radius**2 / (4 * max(gain, 1))
    return Gaussian(
        mean=scaled.mean(0),
        prior_variance=spread + noise,
        noise_variance=noise * float(rows.mean()),
        weighted=True,
    )
