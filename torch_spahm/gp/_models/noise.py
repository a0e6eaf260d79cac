"""Reading and writing the noise variance of GPyTorch's Gaussian likelihoods."""

from typing import Any

import torch
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from torch import Tensor

from torch_spahm.gp._maths.hyperparameters import Slot


def read_noise(likelihood: Any, tasks: tuple[int, ...]) -> Tensor | None:
    """Return the variance, of shape `tasks`, or None unless it is Gaussian and constant."""
    slots = noise_slots(likelihood)
    if not slots:
        return None
    total = torch.stack([_per_task(slot.read().exp(), tasks) for slot in slots])
    return total.sum(0)


def write_noise(likelihood: Any, noise: Tensor) -> None:
    """Set the variance, as nearly as the likelihood's constraints and shape allow."""
    slots = noise_slots(likelihood)
    for index, slot in enumerate(slots):
        shared = slot.tensor.numel() == 1
        if index < len(slots) - 1:
            value = noise.min() / 2  # the part common to all tasks; the last slot takes the rest
        else:
            value = noise.mean() if shared else noise.reshape(slot.tensor.shape)
        value = value.clamp(
            slot.constraint.lower_bound.double(), slot.constraint.upper_bound.double()
        )
        slot.write(value.log().expand(slot.tensor.shape))
        noise = noise - value.reshape(-1)


def noise_slots(likelihood: Any) -> list[Slot]:
    if isinstance(likelihood, GaussianLikelihood):
        return [Slot(likelihood.noise_covar, "raw_noise")]
    if isinstance(likelihood, MultitaskGaussianLikelihood) and likelihood.rank == 0:
        names = ("raw_noise", "raw_task_noises")
        return [Slot(likelihood, name) for name in names if hasattr(likelihood, name)]
    return []


def _per_task(value: Tensor, tasks: tuple[int, ...]) -> Tensor:
    return value.reshape(-1).expand(tasks or (1,)).reshape(tasks)
