"""Reading and replacing the inducing points of a user's model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.gp._models import ModelView, open_model
from torch_spahm.gp._models.exact import DenseView
from torch_spahm.gp._models.transforms import changing_units
from torch_spahm.gp._models.view import RECORDS
from torch_spahm.gp._rows import as_inputs, as_numbers


def get_inducing_points(model: Any) -> Tensor:
    """Return a copy of the inducing points, (M, D), or (T, M, D) if each task has its own.

    They are in the units of the model's inputs, before any BoTorch transform.
    """
    view = open_model(model)
    return view.points.to(view.holder.inducing_points.dtype)


def get_inducing_values(model: Any) -> Tensor:
    """Return the posterior mean of the latent function at the inducing points, (M,) or (T, M)."""
    view = open_model(model)
    return view.posterior().mean_at(view.points).to(view.holder.inducing_points.dtype)


def set_inducing_points(model: Any, points: Any) -> None:
    """Give `model` any number of new inducing points, in place, keeping what it knew.

    A variational model's posterior is carried over to the new points. An SGPR model computes it
    again from its rows. The parameters are new objects, so make a new optimiser to train further.

    Args:
        points: (M, D), or (T, M, D) to give each task its own.

    Raises:
        InputError: If the model or the points cannot be used. The model is then as it was.
    """
    view = open_model(model)
    points = _as_points(points, view)
    with view.changing():
        view.move_points(points)


def load_state_dict(model: Any, state: Mapping[str, Tensor]) -> None:
    """Load the `state_dict()` of a model whose points were replaced into one of any other size.

    Raises:
        InputError: If `state` is not the whole state dict of such a model. Nothing is then loaded.
    """
    view = open_model(model)
    prefix = view.prefix
    if (key := f"{prefix}inducing_points") in state:
        _as_points(state[key], view)
    elif not isinstance(view, DenseView):
        raise InputError(f"Expected the key {key!r} in the state dict of a {type(model).__name__}.")
    with view.changing(), changing_units(model, view.width, view.tasks):
        view.resize_for(state, prefix)
        # An earlier release did not count the rows that a fused posterior holds.
        state = {k: v for k, v in model.state_dict().items() if k.endswith(".fused_rows")} | {
            **state
        }
        for name in RECORDS:
            stored = state.get(prefix + name)
            view.set_record(name, None if stored is None else stored.numpy(force=True).tobytes())
        if missing := sorted(model.state_dict().keys() - state.keys()):
            raise InputError(
                f"Expected a whole state dict, got one without {', '.join(missing)}. "
                "Save model.state_dict(), not named_parameters()."
            )
        try:
            # BoTorch's override would fit the transforms to this model's rows again.
            torch.nn.Module.load_state_dict(model, state)
        except RuntimeError as error:
            raise InputError(f"The state dict is of another architecture. {error}") from error


def _as_points(values: Any, view: ModelView) -> Tensor:
    if getattr(values, "ndim", 2) != 3 and not isinstance(values, list):
        return as_inputs(values, "points", view.width, view.feature_names).detach().to(view.device)
    points = as_numbers(values, "points").detach().to(view.device)
    if points.ndim == 3 and points.shape[:1] in (view.tasks, (1,)):
        as_inputs(points[0], "points", view.width)
        return points
    return as_inputs(points, "points", view.width)
