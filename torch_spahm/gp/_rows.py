"""Checking the inputs and targets that users pass in."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_spahm._checks import as_array, convert_array, require_real
from torch_spahm._columns import by_name, column_names
from torch_spahm.errors import InputError


def as_numbers(values: Any, name: str) -> Tensor:
    """Return finite real numbers as a float64 tensor, on the device where they are."""
    tensor = convert_array(values, name, _as_tensor, "an array of numbers ({}).")
    require_real(tensor, name)
    if len(wrong := (~tensor.isfinite()).nonzero()):
        at, columns = wrong[0].tolist(), column_names(values)
        place = [f"row {row}" for row in at[-2:][:1]]
        place += [f"column {repr(columns[c]) if columns else c}" for c in at[1:][-1:]]
        raise InputError(
            f"{name}: expected finite numbers, got {tensor[tuple(at)].item()} in "
            f"{', '.join(place) or 'its one entry'}. Fill or drop what is missing."
        )
    return tensor.double()


def as_inputs(
    values: Any, name: str, width: int | None = None, columns: Sequence[str] | None = None
) -> Tensor:
    """Return an (N, D) float64 matrix. As in GPyTorch, a vector is N inputs of one feature.

    If `columns` are given, a data frame's are picked by name.
    """
    x = as_numbers(by_name(values, columns, name), name)
    given = tuple(x.shape)
    if x.ndim == 1:
        x = x[:, None]
    if x.ndim != 2 or 0 in x.shape or width not in (None, x.shape[1]):
        raise InputError(f"{name}: expected shape (N, {width or 'D'}) with N ≥ 1, got {given}.")
    return x


def as_batch(values: Any, width: int, columns: Sequence[str] | None) -> Tensor:
    """Return inputs to predict at, (..., N, D). A tensor of floats keeps its dtype."""
    if getattr(values, "ndim", 2) <= 2:
        x = as_inputs(values, "x", width, columns)
    elif (x := as_numbers(values, "x")).shape[-1] != width or not x.numel():
        raise InputError(f"x: expected shape (..., N, {width}) with N ≥ 1, got {tuple(x.shape)}.")
    return x.to(values) if isinstance(values, Tensor) and values.is_floating_point() else x


def as_rows(
    x: Any,
    y: Any,
    width: int | None = None,
    tasks: tuple[int, ...] = (),
    columns: Sequence[str] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return inputs (N, D) and targets (*tasks, N), given targets (N, *tasks)."""
    x, y = as_inputs(x, "x", width, columns).detach(), as_numbers(y, "y").detach()
    if not tasks and y.shape == (len(x), 1):
        y = y[:, 0]
    if y.shape != (len(x), *tasks):
        raise InputError(f"y: expected shape {(len(x), *tasks)} to match x, got {tuple(y.shape)}.")
    return x, y.movedim(0, -1).to(x.device)


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(np.array(as_array(values), order="C"))
