"""BoTorch's input and outcome transforms, recognised by name since BoTorch is optional."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torch_spahm.gp._maths.prior import Units
from torch_spahm.gp._models.likelihoods import known_noise


def is_botorch_wrapper(model: Any) -> bool:
    return _is_a(model, "ApproximateGPyTorchModel")


def is_botorch(model: Any) -> bool:
    return is_botorch_wrapper(model) or _is_a(model, "SingleTaskGP")


def holds_raw_inputs(core: Any) -> bool:
    """Say whether `train_inputs` are in the user's units, as a SingleTaskGP's are in train mode."""
    return _is_a(core, "SingleTaskGP") and not core._has_transformed_inputs


def unsupported_transform(model: Any) -> str | None:
    """Name the first transform that is not one affine map of every column, if there is one."""
    inputs, outcome = _transforms(model)
    if inputs is not None and not (
        is_botorch(model)
        and _is_a(inputs, "AffineInputTransform")
        and inputs.transform_on_train
        and inputs.transform_on_eval
        and not inputs.reverse
        and not hasattr(inputs, "indices")
        and not inputs.batch_shape
    ):
        return type(inputs).__name__
    if outcome is not None and not (
        is_botorch(model) and type(outcome).__name__ == "Standardize" and outcome._outputs is None
    ):
        return type(outcome).__name__
    return None


def has_transforms(model: Any) -> bool:
    return any(transform is not None for transform in _transforms(model))


def read_units(model: Any, width: int, tasks: tuple[int, ...]) -> Units:
    inputs, outcome = _transforms(model)
    units = Units(width, tasks)
    with torch.no_grad():
        if inputs is not None:
            units.offset.copy_(inputs.offset.reshape(-1))
            units.log_stretch.copy_(inputs.coefficient.double().log().reshape(-1))
        if outcome is not None:
            units.shift.copy_(outcome.means.reshape(tasks))
            units.log_scale.copy_(outcome.stdvs.double().log().reshape(tasks))
    return units


def write_units(model: Any, units: Units) -> None:
    inputs, outcome = _transforms(model)
    if inputs is not None:
        inputs._offset = units.offset.detach()[None].to(inputs._offset, copy=True)
        inputs._coefficient = units.log_stretch.detach().exp()[None].to(inputs._coefficient)
    if outcome is not None:
        outcome.means = units.shift.detach().reshape(1, -1).to(outcome.means, copy=True)
        outcome.stdvs = units.scale.detach().reshape(1, -1).to(outcome.stdvs)
        outcome._stdvs_sq = outcome.stdvs.square()


@contextmanager
def changing_units(model: Any, width: int, tasks: tuple[int, ...]) -> Iterator[None]:
    """Keep the model trainable while the block changes its transforms.

    BoTorch stores its rows already transformed, and relearns its bounds in each training step.
    """
    old = read_units(model, width, tasks)
    yield
    new = read_units(model, width, tasks)
    if all(map(torch.equal, old.parameters(), new.parameters())):
        return
    core = model.model if is_botorch_wrapper(model) else model
    freeze_inputs(model)
    likelihood: Any = getattr(model, "likelihood", None)
    if (known := known_noise(likelihood)) is not None:
        ratio = (old.scale / new.scale).to(known)[..., None] ** 2
        given, learned = likelihood.noise_covar.noise, likelihood.second_noise_covar
        likelihood.noise_covar.noise = (given * ratio).to(given)
        if learned is not None:
            least = learned.raw_noise_constraint.lower_bound
            learned.noise = (learned.noise.detach() * ratio).clamp_min(1.001 * least).to(given)
    if getattr(core, "train_inputs", None) and not holds_raw_inputs(core):
        x = core.train_inputs[0]
        core.train_inputs = (new.inward(old.outward(x.cpu())).to(x),)
    if getattr(core, "train_targets", None) is not None:
        y, axis = core.train_targets, 0 if core is model else -1  # where the tasks are
        rescaled = y.cpu().double().movedim(axis, -1) * old.scale + old.shift - new.shift
        core.train_targets = (rescaled / new.scale).movedim(-1, axis).to(y)


def freeze_inputs(model: Any) -> None:
    if (inputs := _transforms(model)[0]) is not None:
        inputs.learn_coefficients = False


def _transforms(model: Any) -> tuple[Any, Any]:
    return getattr(model, "input_transform", None), getattr(model, "outcome_transform", None)


def _is_a(value: Any, name: str) -> bool:
    return any(
        base.__name__ == name and base.__module__.startswith("botorch.")
        for base in type(value).__mro__
    )
