"""Refitting the last layer from sums over the clients' rows.

A head is (F + 1, C): the last layer's weights transposed, and then its biases.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_spahm._arrays import Arrays
from torch_spahm.errors import InputError
from torch_spahm.nn._structure import Structure

BATCH = 256
MAX_FEATURES = 8192
_BLENDS = torch.cartesian_prod(torch.linspace(0, 1, 5), torch.logspace(-2, 2, 13, base=2)).double()
NUM_BLENDS = len(_BLENDS)
_SHAPES = {"squeeze", "unsqueeze", "flatten", "reshape"}
_LINKS = {"softmax", "log_softmax", "sigmoid", "logsigmoid"}
_JITTER = 1e-6

Batches = Iterable[tuple[Tensor, Tensor]]
"""The last layer's inputs, (n, F), with targets as `read_targets` returns them."""


def read_targets(y: Tensor, structure: Structure, outputs: int) -> Tensor:
    """Return class labels, (N,) int64, or targets of regression, (N, C) float64."""
    last, after = structure.steps[structure.last], structure.steps[structure.last + 1 :]
    allowed = _SHAPES if y.is_floating_point() else _SHAPES | _LINKS
    if y.is_floating_point() and len(y) and ((y == 0) | (y == 1)).all():
        raise InputError("y: got floats that are all 0 or 1. Pass class labels as integers.")
    for step in [last] * (last.op != "Linear") + [s for s in after if s.op not in allowed]:
        raise InputError(
            f"data can refit only a last Linear layer that gives logits or the targets themselves, "
            f"but this network ends in {step}. Pass class_counts instead."
        )
    if y.is_floating_point():
        if y.numel() != len(y) * outputs or not y.isfinite().all():
            raise InputError(f"y: expected {outputs} finite numbers a row, got {tuple(y.shape)}.")
        return y.double().reshape(len(y), outputs)
    return read_labels(y, outputs)


def read_labels(y: Tensor, outputs: int) -> Tensor:
    classes, y = max(outputs, 2), y.long()
    if y.numel() != len(y) or not ((y >= 0) & (y < classes)).all():
        raise InputError(
            f"y: expected one label from 0 to {classes - 1} a row. For regression, pass floats."
        )
    return y.reshape(len(y))


def require_refittable(inputs: int) -> None:
    if inputs > MAX_FEATURES:
        raise InputError(
            f"The last layer has {inputs} inputs, and sums can refit at most {MAX_FEATURES}. "
            "Lower width, or leave out the data."
        )


def head_of(layer: Any) -> Tensor:
    bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return torch.cat([layer.weight.T, bias[None]]).detach().double()


def sum_moments(batches: Batches, head: Tensor, is_classifier: bool) -> Arrays:
    """Sum h hᵀ, of which the upper triangle is sent, and h yᵀ over h = [inputs, 1]."""
    size, outputs = head.shape
    gram = head.new_zeros(size, size)
    cross = head.new_zeros(size, max(outputs, 2) if is_classifier else outputs)
    for features, y in batches:
        h = _with_ones(features)
        gram.addmm_(h.T, h)
        cross.addmm_(h.T, (functional.one_hot(y, cross.shape[1]) if is_classifier else y).to(h))
    name = "class_sums" if is_classifier else "target_sums"
    return {"gram": gram[_upper(size, gram)], name: cross}


def refit(sums: Arrays, merged: Tensor, has_bias: bool) -> Tensor:
    """Solve for a head: by least squares, or for classes by linear discriminant analysis."""
    gram = merged.new_zeros(len(merged), len(merged))
    gram[_upper(len(gram), gram)] = sums["gram"]
    gram = gram + gram.triu(1).T
    if not (count := gram[-1, -1]) > 0:
        raise InputError("Expected rows to refit the last layer on, but no client has any.")
    mean = gram[-1, :-1] / count
    centred = gram[:-1, :-1] - count * mean.outer(mean)
    # The ridge is one row's worth of each input's own variance.
    ridge = centred.diag().clamp_min(0) / count + _JITTER * gram.diag()[:-1].mean() / count + 1e-30

    def regress(cross: Tensor) -> Tensor:
        """Fit these sums of h yᵀ, keeping to the merged head where the rows say nothing."""
        kept = slice(None if has_bias else -1)
        matrix = gram + functional.pad(ridge, (0, 1)).diag()
        step = torch.linalg.solve(matrix[kept, kept], (cross - gram @ merged)[kept])
        return merged + functional.pad(step, (0, 0, 0, len(merged) - len(step)))

    if "target_sums" in sums:
        return regress(sums["target_sums"])
    sizes = sums["class_sums"][-1]
    gaps = (sums["class_sums"][:-1] - mean.outer(sizes)) / sizes.clamp_min(1)
    within = centred - (gaps * sizes) @ gaps.T + ridge.diag()
    weight = torch.linalg.solve(within / count, gaps)
    bias = sizes.clamp_min(0.5).log() - (weight * (gaps / 2 + mean[:, None])).sum(0)
    head = torch.cat([weight, bias[None]])
    head = head.diff() if merged.shape[1] == 1 else head - head.mean(1, keepdim=True)
    # Activations are far from Gaussian, so these logits are too large. The clients' are not.
    usual = merged if merged.shape[1] == 1 else merged - merged.mean(1, keepdim=True)
    sizes = torch.stack([(own * (gram @ own)).sum() for own in (usual, head)])
    head = head * (sizes[0] / sizes[1]).sqrt().nan_to_num(1).clamp(0.01, 1)
    return head if has_bias else regress(gram @ head)


def sum_losses(batches: Batches, refitted: Tensor, merged: Tensor) -> Arrays:
    """Sum the log loss of each blend of the two heads, (B,)."""
    losses, merged = refitted.new_zeros(NUM_BLENDS), merged.to(refitted)
    for features, y in batches:
        new, old = (_with_ones(features) @ head for head in (refitted, merged))
        for index in range(NUM_BLENDS):
            logits = blend(new, old, index)
            logits = functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
            losses[index] += functional.cross_entropy(logits, y, reduction="sum")
    return {"losses": losses}


def blend(refitted: Tensor, merged: Tensor, index: int) -> Tensor:
    share, sharpness = _BLENDS[index].tolist()
    return sharpness * merged.lerp(refitted, share)


def _with_ones(features: Tensor) -> Tensor:
    return functional.pad(features.double(), (0, 1), value=1.0)


def _upper(size: int, like: Tensor) -> Tensor:
    return like.new_ones(size, size, dtype=torch.bool).triu()
