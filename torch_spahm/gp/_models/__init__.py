"""The only code that knows how GPyTorch and BoTorch lay out a model.

`open_model` wraps a user's model in a `ModelView`, which reads and writes a `Posterior`.
"""

from typing import Any

import gpytorch
import torch

from torch_spahm.errors import InputError
from torch_spahm.gp._models.exact import exact_view
from torch_spahm.gp._models.holding import own_class
from torch_spahm.gp._models.transforms import is_botorch_wrapper
from torch_spahm.gp._models.variational import VariationalView
from torch_spahm.gp._models.view import ModelView, UnsupportedModelError

__all__ = ["ModelView", "UnsupportedModelError", "open_model"]


def open_model(model: Any, likelihood: Any = None) -> ModelView:
    """Return a view of `model`, or raise `UnsupportedModelError`. The model is not changed."""
    if likelihood is not None and not isinstance(likelihood, gpytorch.likelihoods.Likelihood):
        raise InputError(
            f"likelihood: expected a GPyTorch likelihood, got {type(likelihood).__name__}."
        )
    core = model.model if is_botorch_wrapper(model) else model
    name = type(core).__name__
    for base, view in (
        (gpytorch.models.ApproximateGP, VariationalView),
        (gpytorch.models.ExactGP, exact_view),
    ):
        if isinstance(core, base):
            if own_class(core).__call__ is not base.__call__:
                raise UnsupportedModelError(
                    f"{name} overrides __call__, as deep GPs do, so its predictions do not follow "
                    "from its inducing points alone."
                )
            return view(model, core, likelihood)
    hint = isinstance(core, torch.nn.Module) * (
        " If it holds a GP layer, pass that layer only where every client feeds it the same "
        "features, from one shared and frozen network. Else call the network in the GP's own "
        "forward, with the inducing points among the raw inputs."
    )
    raise UnsupportedModelError(
        f"Expected a GPyTorch ApproximateGP or ExactGP, or a BoTorch SingleTaskGP or "
        f"SingleTaskVariationalGP, got {name}.{hint}"
    )
