"""One step of federated EM, or of Lloyd's k-means: each client's half, then the server's."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.metrics import pairwise_distances_argmin

from torch_spahm.mixtures._components import Components, has_matrices, pool, restrict
from torch_spahm.mixtures._estimators import build_model

_NO_ROWS = 1e-9


def summarize(fused: Components, x: np.ndarray) -> tuple[Components, float]:
    """Share the rows, (N, D), among the components.

    Returns:
        Each share's size, mean and covariance, which hold the same as its sums but lose no digits
        far from the origin; and the rows' total log likelihood or, for k-means, minus the inertia.
    """
    means = fused.means.numpy(force=True)
    shares, score = _responsibilities(fused, x)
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


def _responsibilities(fused: Components, x: np.ndarray) -> tuple[np.ndarray, float]:
    if len(x) == 0:
        return np.zeros((0, len(fused.means))), 0.0
    origin = fused.means.mean(0)
    fused, x = fused._replace(means=fused.means - origin), x - origin.numpy(force=True)
    if fused.kind == "kmeans":
        means = fused.means.numpy(force=True)
        nearest = pairwise_distances_argmin(x, means)
        return np.eye(len(means))[nearest], -float(np.square(x - means[nearest]).sum())
    model = build_model(fused, (), np.float64)
    return model.predict_proba(x), float(model.score_samples(x).sum())


def maximize(
    fused: Components, summaries: Sequence[Components], reg_covar: float, some_absent: bool = False
) -> Components:
    """Pool the clients' summaries. A component without rows keeps its mean and covariance.

    With `some_absent`, the rows that `fused` has and the summaries lack stay where they were.
    Others' rows would else capture an absent client's components, and never give them back.
    """
    everyone = torch.arange(len(fused.means), device=fused.means.device)
    is_held = [summary.sizes > 0 for summary in summaries]
    staying = _NO_ROWS * (~torch.stack(is_held).any(0)).double()
    if some_absent:
        lost = fused.sizes - sum(summary.sizes for summary in summaries)
        where = lost.clamp_min(0) / lost.clamp_min(0).sum().clamp_min(_NO_ROWS)
        staying += lost.sum().clamp_min(0) * where
    is_idle = staying > 0
    parts = [fused._replace(sizes=staying).take(is_idle)]
    for summary, held in zip(summaries, is_held, strict=True):
        parts.append(summary.take(held).with_added_variance(reg_covar))
    return pool(parts, [everyone[mask] for mask in (is_idle, *is_held)], fused.kind)
