"""The numbers that define a prior, as one vector that means the same in every client's model.

GPyTorch's raw parameters depend on each model's constraints, so the vector holds actual values:
their logarithms, where they must be positive.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.constraints import Interval, Positive
from torch import Tensor

from torch_spahm.errors import InputError

TRANSFORMS = ("input_transform", "outcome_transform")
"""Where BoTorch keeps what a prior holds as its `Units`."""

HELD = "fused_posterior"
"""Where a model with no inducing points of its own keeps a fused GP."""

_NOT_OF_THE_PRIOR = (
    Interval,
    gpytorch.priors.Prior,
    gpytorch.likelihoods.Likelihood,
    gpytorch.variational._VariationalStrategy,
)


class Slot(NamedTuple):
    """One parameter or buffer of a module."""

    module: Any
    name: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def constraint(self) -> Any:
        return getattr(self.module, f"{self.name}_constraint", None)

    @property
    def positive(self) -> bool:
        return self.constraint is not None and bool((self.constraint.lower_bound >= 0).all())

    def read(self) -> Tensor:
        value = self.tensor.detach().double()
        if self.constraint is not None:
            value = self.constraint.transform(value)
        return value.log() if self.positive else value

    def limits(self) -> Tensor:
        """Return the least and the most that training could make of `read`, as (2, size)."""
        value = self.read().reshape(-1)
        if not self.tensor.requires_grad:
            return value.expand(2, -1)
        edges = [value.new_tensor(-torch.inf), value.new_tensor(torch.inf)]
        if self.constraint is not None:
            edges = [self.constraint.lower_bound.to(value), self.constraint.upper_bound.to(value)]
        name = f"{self.name.removeprefix('raw_')}_prior"
        if isinstance(prior := getattr(self.module, name, None), gpytorch.priors.UniformPrior):
            edges = [edges[0].maximum(prior.low.to(value)), edges[1].minimum(prior.high.to(value))]
        both = torch.stack([edge.expand(self.tensor.shape).reshape(-1) for edge in edges])
        return both.log() if self.positive else both

    def write(self, value: Tensor) -> None:
        value = value.to(self.tensor.device)
        actual = value.exp() if self.positive else value
        if self.constraint is not None:
            low, high = self.constraint.lower_bound.double(), self.constraint.upper_bound.double()
            # Rounding may put a value that sat on its bound just outside it.
            inside = actual.maximum(low + 1e-9 * low.abs().nan_to_num(posinf=0))
            inside = inside.minimum(high - 1e-9 * high.abs().nan_to_num(posinf=0))
            if not torch.allclose(inside, actual, rtol=1e-5, atol=0):
                raise InputError(
                    f"{type(self.module).__name__}.{self.name.removeprefix('raw_')}: expected a "
                    f"value within {self.constraint}, got {actual.flatten().tolist()} from the "
                    "fused GP. Widen that constraint."
                )
            actual = self.constraint.inverse_transform(inside)
        with torch.no_grad():
            self.tensor.copy_(actual)


def slots_of(*roots: torch.nn.Module) -> list[Slot]:
    """List the floating-point parameters and buffers on which these modules' prior depends."""
    modules = {id(module): module for root in roots for module in _walk(root)}
    return [
        Slot(module, name)
        for module in modules.values()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and tensor.is_floating_point()
    ]


def split(vector: Tensor, slots: Sequence[Slot]) -> Iterator[tuple[Slot, Tensor]]:
    parts = vector.split([slot.tensor.numel() for slot in slots])
    for slot, part in zip(slots, parts, strict=True):
        yield slot, part.reshape(slot.tensor.shape)


def free(slots: Sequence[Slot]) -> None:
    """Replace the constraints of a private copy, so that its raw values are the vector's own."""
    for slot in slots:
        value = slot.read()
        if slot.constraint is not None:
            plain = Positive(torch.exp, torch.log) if slot.positive else _Unbounded()
            slot.module.register_constraint(slot.name, plain.to(value.device))
        slot.tensor.data = value


class _Unbounded(Interval):
    def __init__(self) -> None:
        super().__init__(-torch.inf, torch.inf, transform=None, inv_transform=None)


def _walk(module: Any) -> Iterator[torch.nn.Module]:
    if isinstance(module, gpytorch.kernels.InducingPointKernel):
        yield from _walk(module.base_kernel)
    elif not isinstance(module, _NOT_OF_THE_PRIOR):
        yield module
        for name, child in module.named_children():
            if name not in (HELD, *TRANSFORMS):
                yield from _walk(child)
