"""Both halves of the fine layer's two rounds: agreeing on its scales, and matching its points."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm._inputs import MAX_ATOMS_PER_CLIENT
from torch_spahm.aggregation import MATCH, Aggregate, Arrays
from torch_spahm.errors import InputError
from torch_spahm.gp._fine import points, scales
from torch_spahm.gp._fine.layer import BY_POINT, FineLayer

SCALES = "scales"
POINTS = f"{MATCH}/fine"
STAGES = (SCALES, POINTS)

# The clients send this many times the budget, and the match decides where points can be spared.
_SURPLUS = 3
_CHECKED_ROWS = 1000


def next_stage(state: Arrays) -> str | None:
    if "_fine_rows" not in state:
        return SCALES
    return POINTS if "share/fine" in state and "atoms/fine" not in state else None


def request(stage: str, state: Arrays, min_rows: int, max_points: int) -> Arrays:
    """Return what the clients need beside the shared model."""
    if stage == SCALES:
        return {}
    rate = _SURPLUS * max_points / state["_fine_rows"]
    return {"min_rows": torch.tensor(min_rows), "points_per_row": rate}


def reply(stage: str, request: Arrays, x: Tensor, residuals: Tensor, coarse: Tensor) -> Arrays:
    """Answer for inputs (N, D) and residuals (N,). `coarse`, (M, D), are the shared points."""
    if stage == SCALES:
        found = learn_scales(x, residuals, coarse)._asdict() | {"num_rows": len(x)}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in found.items()}
    count = min(math.ceil(len(x) * request["points_per_row"]), MAX_ATOMS_PER_CLIENT)
    rows = join(request, [_each_row(x, residuals)])
    if len(x) < (min_rows := int(request["min_rows"])):
        own, scatter, misfit = rows.take(x.new_zeros(0).long()), x.new_zeros(()), x.new_zeros(2)
    else:
        own = points.average(rows, labels := points.group(rows, count, min_rows))
        scatter = ((x - own.atoms[labels]) / own.lengthscales).square().sum()
        misfit = _misfit(own, x, residuals, request["noise"])
    return {name: getattr(own, name) for name in BY_POINT} | {"scatter": scatter, "misfit": misfit}


def _misfit(layer: FineLayer, x: Tensor, residuals: Tensor, noise: Tensor) -> Tensor:
    """Sum the rows' squared errors beyond the layer's variance, and their nearness to its points.

    The layer takes a group's mean residual for the value at its mean input. That is far off where
    the function bends within a group. These rows made the points, so the excess is if anything low.
    """
    step = -(-len(x) // _CHECKED_ROWS)
    given = layer.condition(x[::step])
    errors = (residuals[::step] - layer.mean(given)).square() / noise
    excess = errors - (1 - layer.share + given.variance)
    return step * torch.stack([excess.sum(), (1 - given.variance / layer.share).sum()])


def learn_scales(x: Tensor, residuals: Tensor, coarse: Tensor) -> scales.Scales:
    # The shared points show each feature's range in the whole federation.
    spread = coarse.std(0, correction=0).maximum(x.std(0, correction=0))
    given = x - x.mean(0), residuals, spread.where(spread > 0, 1)
    return scales.learn(*(part.numpy(force=True) for part in given))


def kernel_of(position: np.ndarray | None, like: Tensor) -> Arrays:
    if position is None:
        return {}
    found = like.new_tensor(position)
    return {"lengthscales/fine": found[:-1].exp(), "share/fine": found[-1].sigmoid()}


def check(stage: str, reply: Arrays, width: int, min_rows: int) -> None:
    if stage == SCALES:
        require_shapes(reply, {"position": (width + 1,), "gain": (), "gain_variance": ()})
        require_shapes(reply, {"num_rows": ()})
        if reply["num_rows"] < 1 or reply["gain_variance"] < 0:
            raise InputError("expected a row or more, and a gain_variance of at least 0")
        return
    count = len(reply["atoms"])
    require_shapes(reply, {"atoms": (count, width), "values": (count,), "rows": (count,)})
    require_shapes(reply, {"scatter": (), "misfit": (2,)})
    if (reply["rows"] < min_rows).any() or reply["scatter"] < 0:
        raise InputError(f"expected points of at least {min_rows} rows, and no negative scatter")


def take_scales(state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
    found = [
        scales.Scales(r["position"].numpy(force=True), float(r["gain"]), float(r["gain_variance"]))
        for r in replies
    ]
    rows = torch.stack([reply["num_rows"] for reply in replies]).sum()
    return Aggregate({**state, **kernel_of(scales.agree(found), rows), "_fine_rows": rows})


def take_points(state: Arrays, replies: Sequence[Arrays], max_points: int, seed: int) -> Aggregate:
    """Match the points in the kernel's metric, and average the copies."""
    local, sizes = join(state, replies), [len(reply["atoms"]) for reply in replies]
    if not len(local):
        return Aggregate({**state, **local.write()}, local.rows.long().split(sizes))
    # Points are copies within their own rows' spread, or where noise hides the difference.
    scatter = sum(float(reply["scatter"]) for reply in replies) / float(local.rows.sum())
    radius = max(math.sqrt(scatter), 1 - float(local.share))
    labels = points.match(local, sizes, radius, max_points, seed)
    layer = points.refitted(points.average(local, labels), local)
    excess, nearness = torch.stack([reply["misfit"] for reply in replies]).sum(0)
    if excess > 0 and nearness > 0:
        layer = replace(layer, blur=(excess / nearness).clamp_max(layer.share))
    return Aggregate({**state, **layer.write()}, labels.split(sizes))


def own_layer(
    shared: FineLayer | None, x: Tensor, residuals: Tensor, coarse: Tensor
) -> FineLayer | None:
    """Give a client a layer with a point for each of its rows, among the others' `shared` points.

    Without a shared layer it learns the scales alone, and has no layer if they gain nothing.
    """
    own = _each_row(x.clone(), residuals)
    if shared is None:
        kernel = kernel_of(scales.agree([learn_scales(x, residuals, coarse)]), x)
        return join(kernel, [own]) if kernel else None
    # A point that is nearer to these rows than to any other point was most likely made of them.
    to_rows = KDTree(shared.scaled(x).numpy(force=True)).query(shared.tree.data)[0]
    is_others = to_rows > shared.tree.query(shared.tree.data, [2])[0][:, 0]
    return join(shared.write(), [own, vars(shared.take(x.new_tensor(is_others).bool()))])


def _each_row(x: Tensor, residuals: Tensor) -> Arrays:
    return {"atoms": x, "values": residuals, "rows": torch.ones_like(residuals)}


def join(kernel: Arrays, parts: Sequence[Arrays]) -> FineLayer:
    """Put the points of all the `parts` under the lengthscales and the share in `kernel`."""
    joined = {name: torch.cat([part[name] for part in parts]) for name in BY_POINT}
    return FineLayer(**joined, lengthscales=kernel["lengthscales/fine"], share=kernel["share/fine"])
