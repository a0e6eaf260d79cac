"""A model's prior, in the model's own code."""

import copy
from typing import Any

import torch
from gpytorch.kernels import InducingPointKernel
from torch import Tensor

from torch_spahm.gp._maths.hyperparameters import HELD, TRANSFORMS

_DROPPED = (
    *("train_inputs", "train_targets", "_train_targets", "_original_train_inputs"),
    *("prediction_strategy", "variational_strategy", "likelihood", HELD, *TRANSFORMS),
)


def bare_copy(core: Any) -> Any:
    """Copy a GP without its rows, caches, likelihood, transforms or inducing points."""
    # Tensors kept as plain attributes escape `double()`, and may be part of a graph.
    memo: dict[int, Any] = {
        id(value): value.detach().to(torch.float64, copy=True)
        for module in core.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and value.is_floating_point()
    }
    values = [getattr(core, name, None) for name in _DROPPED]
    memo |= {id(value): None for value in values if value is not None}
    for kernel in core.modules():
        if isinstance(kernel, InducingPointKernel):
            memo[id(kernel)] = copy.deepcopy(kernel.base_kernel, memo)
    bare = copy.deepcopy(core, memo)
    bare._has_transformed_inputs = True  # or BoTorch's `eval` would look for the rows
    return bare
