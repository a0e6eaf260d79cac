"""Reading the priors that a model has on its hyperparameters."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torch_spahm.gp._maths.hyperparameters import Slot, free, slots_of
from torch_spahm.gp._maths.hyperprior import OFFSETS
from torch_spahm.gp._models.bare import bare_copy
from torch_spahm.gp._models.noise import noise_slots
from torch_spahm.gp._models.view import ModelView


def write_hyperprior(view: ModelView) -> dict[str, Tensor]:
    """Return the `slopes` of a `Hyperprior` around the model's own values, if it has any priors."""
    modules = [view.core] if view.likelihood is None else [view.core, view.likelihood]
    if not any(True for module in modules for _ in module.named_priors()):
        return {}
    bare, (prior, slots) = bare_copy(view.core), view.prior_and_slots()
    by_slot = dict(zip(slots_of(view.core), _slopes(bare, slots_of(bare)), strict=True))
    size, noise = len(prior.hyperparameters), view.noise
    table = torch.zeros(size + (0 if noise is None else noise.numel()), len(OFFSETS)).double()
    own = torch.cat([table[:0], *(by_slot[slot] for slot in slots)])
    table[: len(own)] = own
    if noise is not None:
        likelihood = copy.deepcopy(view.likelihood)
        table[size:] = _slopes(likelihood, noise_slots(likelihood))[-1]
    return {"hyperprior": table.to(view.device)}


def _slopes(copied: Any, slots: Sequence[Slot]) -> list[Tensor]:
    """Move all of a private copy's values by each offset. Return each slot's slopes, (size, K)."""
    copied.double()
    free(slots)
    tensors = [slot.tensor.requires_grad_() for slot in slots]
    centres = [tensor.detach().clone() for tensor in tensors]
    found = [torch.zeros(tensor.numel(), len(OFFSETS)).double() for tensor in tensors]
    for knot, offset in enumerate(OFFSETS.tolist()):
        for tensor, centre in zip(tensors, centres, strict=True):
            tensor.data, tensor.grad = centre + offset, None
        for _, module, prior, closure, _ in copied.named_priors():
            # Outside a prior's support there is no slope, and the limits keep the server in.
            with torch.enable_grad(), suppress(ValueError):
                if (density := prior.log_prob(closure(module)).sum()).requires_grad:
                    density.backward()
        for slopes, tensor in zip(found, tensors, strict=True):
            if tensor.grad is not None:
                slopes[:, knot] = tensor.grad.reshape(-1).nan_to_num(0, 0, 0)
    return found
