"""The `InducingPointKernel` of an SGPR that holds a fused posterior."""

import copy
from typing import Any

from gpytorch.kernels import InducingPointKernel

from torch_spahm.errors import InputError


class FusedKernel(InducingPointKernel):
    """Keeps its buffers in a deep copy, which GPyTorch's own kernel does not."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedKernel":
        other = memo[id(self)] = type(self).__new__(type(self))
        state = {k: v for k, v in vars(self).items() if not k.startswith("_cached")}
        state["_added_loss_terms"] = dict.fromkeys(self._added_loss_terms)
        other.__dict__ = copy.deepcopy(state, memo)
        return other

    def forward(self, *inputs: Any, **options: Any) -> Any:
        if not hasattr(self, "fused_rows"):
            raise InputError(
                "An earlier release pickled this model after apply_to. Bring it up to date with "
                "gp.load_state_dict(model, model.state_dict())."
            )
        return super().forward(*inputs, **options)
