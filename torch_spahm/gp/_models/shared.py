"""Values outside the prior on which the meaning of the latent function depends."""

from collections.abc import Iterator
from typing import Any

import gpytorch
import torch
from torch import Tensor

from torch_spahm.gp._maths.hyperparameters import slots_of

_HOLD_STATISTICS = (torch.nn.modules.batchnorm._NormBase, gpytorch.utils.grid.ScaleToBounds)


def must_agree(core: Any, likelihood: Any) -> Iterator[tuple[str, Tensor]]:
    """Name each tensor that has to be the same at every client, since it cannot be fused."""
    for slot in slots_of(core):
        if isinstance(slot.module, _HOLD_STATISTICS) and slot.name in slot.module._buffers:
            yield f"{type(slot.module).__name__}.{slot.name}", slot.tensor
    if likelihood is None:
        return
    is_gpytorchs = type(likelihood).__module__.startswith("gpytorch.")
    for name, value in likelihood.named_parameters():
        if name == "mixing_weights":
            matters = not value.requires_grad  # learned ones are folded into the upload
        else:
            matters = (
                not is_gpytorchs and "noise" not in name
            )  # GPyTorch's others only set a spread
        if matters:
            yield f"{type(likelihood).__name__}.{name}", value
