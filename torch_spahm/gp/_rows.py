"""Checking the inputs and targets that users pass in."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_spahm._checks import convert_array, require_real
from torch_spahm.errors import InputError


def as_numbers(values: Any, name: str) -> Tensor:
    """Return finite real numbers as a float64 tensor, on the device where they are."""
    tensor = convert_array(values, name, _as_tensor, "an array of numbers ({}).")
    require_real(tensor, name)
    if not tensor.isfinite().all():
        raise InputError(f"{name}: expected finite numbers, got NaN or infinity.")
    return tensor.double()


def as_inputs(values: Any, name: str, width: int | None = None) -> Tensor:
    """Return an (N, D) float64 matrix. As in GPyTorch, a vector is N inputs of one feature."""
    x = as_numbers(values, name)
    given = tuple(x.shape)
    if x.ndim == 1:
        x = x[:, None]
    if x.ndim != 2 or 0 in x.shape or width not in (None, x.shape[1]):
        raise InputError(f"{name}: expected shape (N, {width or 'D'}) with N ≥ 1, got {given}.")
    return x


def as_rows(
    x: Any, y: Any, width: int | None = None, tasks: tuple[int, ...] = ()
) -> tuple[Tensor, Tensor]:
    """Return inputs (N, D) and targets (*tasks, N), given targets (N, *tasks)."""
    x, y = as_inputs(x, "x", width).detach(), as_numbers(y, "y").detach()
    if not tasks and y.shape == (len(x), 1):
        y = y[:, 0]
    if y.shape != (len(x), *tasks):
        raise InputError(f"y: expected shape {(len(x), *tasks)} to match x, got {tuple(y.shape)}.")
    return x, y.movedim(0, -1).to(x.device)


def _as_tensor(values: Any) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
