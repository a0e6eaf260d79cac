"""One step of federated EM, or of Lloyd's k-means, as a sum."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from sklearn.metrics import pairwise_distances_argmin
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm._moments import pool_moments
from torch_spahm.aggregation import Arrays, Shared, Sum
from torch_spahm.errors import InputError
from torch_spahm.mixtures._components import Components, has_matrices, restrict
from torch_spahm.mixtures._estimators import build_model

if TYPE_CHECKING:
    from torch_spahm.mixtures._client import MixtureClient

_NO_ROWS = 1e-9


def _statistics(site: "MixtureClient", shared: Shared) -> Arrays:
    """Sum the rows' offsets from each fused mean, and their squares, in units of `_unit`.

    Such sums lose no digits far from the origin, and are of one size whatever the columns' units.
    """
    if site._rows is None:
        raise InputError("Refinement needs the client's rows: pass them as data, or as x.")
    if site._lacks_weights:
        raise InputError(
            "This KMeans was fitted with sample weights, which refinement would undo. Pass them "
            "as sample_weights, or ones to refine without them."
        )
    fused = Components.read(shared, "cpu")
    rows = site._summed(fused, shared)  # fewer only under a policy that allows no weights
    own, score = summarize(fused, rows, site._worth(shared)[: len(rows)])
    unit, matrices = _unit(fused), has_matrices(fused.kind)
    offsets = (own.means - fused.means) / unit
    squares = own.spreads(matrices=matrices) / _square(unit, matrices) + _square(offsets, matrices)
    squares = torch.einsum("k,k...->k...", own.sizes, squares)
    return {
        "sizes": own.sizes,
        "offsets": own.sizes[:, None] * offsets,
        "squares": squares.sum(0, keepdim=True) if fused.kind == "tied" else squares,
        "score": torch.tensor(score, dtype=torch.float64) / _score_unit(fused),
    }


def _check(shared: Arrays, sums: Arrays) -> None:
    fused = Components.read(shared)
    count, width = fused.means.shape
    squares = (1 if fused.kind == "tied" else count, *[width] * (1 + has_matrices(fused.kind)))
    shapes = {"sizes": (count,), "offsets": (count, width), "squares": squares, "score": ()}
    require_shapes(sums, shapes)
    if (sums["sizes"] < 0).any():
        raise InputError(f"sizes: expected numbers of rows, got {float(sums['sizes'].min())}")


def _finish(state: Arrays, total: Arrays) -> Arrays:
    """A component with fewer rows than the sites would show keeps its mean and covariance."""
    fused = Components.read(state)
    total = {name: value.to(fused.means) for name, value in total.items()}
    if not (num_rows := total["sizes"].sum()) > 0:
        raise InputError("Expected rows to refine the mixture on, but no client has any.")
    unit, matrices = _unit(fused), has_matrices(fused.kind)
    floor = int(state.get("_min_rows", 1))
    least = floor - 0.5 if floor > 1 else 0  # shares of rows never add up to whole numbers
    sizes, is_held = total["sizes"].clamp_min(_NO_ROWS), total["sizes"] > least
    offsets = total["offsets"] / sizes[:, None]
    between = torch.einsum("k,k...->k...", sizes, _square(offsets, matrices))
    if fused.kind == "tied":
        spreads = (total["squares"] - between.sum(0)).expand_as(between) / num_rows
    else:
        spreads = torch.einsum("k,k...->k...", 1 / sizes, total["squares"] - between)
    variances = spreads.diagonal(dim1=-2, dim2=-1) if matrices else spreads
    spreads = spreads - (
        variances.clamp_max(0).diag_embed() if matrices else variances.clamp_max(0)
    )
    covariances = restrict(fused.kind, sizes, spreads * _square(unit, matrices))
    refined = Components(fused.kind, sizes, fused.means + unit * offsets, covariances)
    refined = refined.with_added_variance(float(state["_reg_covar"]))
    refined.means[~is_held] = fused.means[~is_held]
    if fused.kind != "tied":
        refined.covariances[~is_held] = fused.covariances[~is_held]
    score = total["score"] * _score_unit(fused) / num_rows
    return refined.write() | {"scores": torch.cat([state["scores"], score.cpu()[None]])}


REFINE = Sum(
    "statistics",
    statistics=_statistics,
    features=lambda shared: len(shared["atoms"]),
    check=_check,
    finish=_finish,
)


def has_converged(state: Arrays, tol: float) -> bool:
    if len(state["scores"]) < 2:
        return False
    before, after = state["scores"][-2:].tolist()
    return abs(after - before) <= tol * (
        abs(before) if Components.read(state).kind == "kmeans" else 1
    )


def _unit(fused: Components) -> Tensor:
    """Return each column's deviation under the whole mixture, (D,)."""
    as_one = torch.zeros_like(fused.sizes, dtype=torch.int64)
    *_, (variance,) = pool_moments(
        fused.sizes, fused.means, [fused.spreads(matrices=False)], as_one
    )
    return variance.sqrt().where(variance > 0, 1.0)


def _score_unit(fused: Components) -> float:
    return float(_unit(fused).square().mean()) if fused.kind == "kmeans" else 1.0


def _square(vectors: Tensor, matrices: bool) -> Tensor:
    return vectors[..., :, None] * vectors[..., None, :] if matrices else vectors**2


def summarize(fused: Components, x: np.ndarray, worth: np.ndarray) -> tuple[Components, float]:
    """Share the rows, (N, D), which count as `worth`, (N,), among the components.

    Returns:
        Each share's size, mean and covariance, which hold the same as its sums but lose no digits
        far from the origin; and the rows' total log likelihood or, for k-means, minus the inertia.
    """
    means = fused.means.numpy(force=True)
    shares, scores = responsibilities(fused, x)
    shares, score = shares * worth[:, None], float(scores @ worth)
    sizes, matrices = shares.sum(0), has_matrices(fused.kind)
    averages = means.copy()
    spreads = np.zeros((*means.shape, x.shape[1]) if matrices else means.shape)
    for k in np.flatnonzero(sizes > _NO_ROWS):
        members = shares[:, k] > 0
        rows, weights = x[members], shares[members, k] / sizes[k]
        averages[k] = weights @ rows
        rows -= averages[k]
        spreads[k] = (rows.T * weights) @ rows if matrices else weights @ rows**2
    sizes = torch.from_numpy(np.where(sizes > _NO_ROWS, sizes, 0))
    covariances = restrict(fused.kind, sizes, torch.from_numpy(spreads))
    return Components(fused.kind, sizes, torch.from_numpy(averages), covariances), score


def responsibilities(fused: Components, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if len(x) == 0:
        return np.zeros((0, len(fused.means))), np.zeros(0)
    origin = fused.means.mean(0)
    fused, x = fused._replace(means=fused.means - origin), x - origin.numpy(force=True)
    if fused.kind == "kmeans":
        means = fused.means.numpy(force=True)
        nearest = pairwise_distances_argmin(x, means)
        return np.eye(len(means))[nearest], -np.square(x - means[nearest]).sum(1)
    model = build_model(fused, (), np.float64)
    return model.predict_proba(x), model.score_samples(x)
