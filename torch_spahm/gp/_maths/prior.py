"""A GP prior, held apart from any user's model: a private float64 copy of its mean and kernel."""

import copy
import json
import re
from functools import lru_cache
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.gp._maths.blueprint import build
from torch_spahm.gp._maths.hyperparameters import free, slots_of, split
from torch_spahm.gp._maths.linalg import diagonal


class MeanAndKernel(torch.nn.Module):
    def __init__(self, mean: Any, kernel: Any) -> None:
        super().__init__()
        self.mean, self.kernel = mean, kernel

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean(x), self.kernel(x))


class Units(torch.nn.Module):
    """Affine maps around a process g: f(x) = shift + scale · g((x − offset) / stretch)."""

    def __init__(self, width: int, tasks: tuple[int, ...]) -> None:
        super().__init__()
        self.offset = torch.nn.Parameter(torch.zeros(width, dtype=torch.float64))
        self.log_stretch = torch.nn.Parameter(torch.zeros(width, dtype=torch.float64))
        self.shift = torch.nn.Parameter(torch.zeros(tasks, dtype=torch.float64))
        self.log_scale = torch.nn.Parameter(torch.zeros(tasks, dtype=torch.float64))
        self.requires_grad_(False)

    @property
    def scale(self) -> Tensor:
        return self.log_scale.exp()

    def inward(self, x: Tensor) -> Tensor:
        return (x - self.offset) / self.log_stretch.exp()

    def outward(self, x: Tensor) -> Tensor:
        return x * self.log_stretch.exp() + self.offset


class Prior(torch.nn.Module):
    """A prior over functions of D inputs, with one output or a batch `tasks` = (T,) of them.

    Args:
        process: A module whose `forward(x)` is a `MultivariateNormal`. The prior takes it over.
        blueprint: Its JSON-able structure. Equal blueprints have comparable hyperparameters.
        units: Given if, and only if, ``blueprint["units"]`` is true.
    """

    def __init__(self, process: Any, blueprint: dict[str, Any], units: Units | None = None) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.width: int = blueprint["width"]
        self.tasks: tuple[int, ...] = tuple(blueprint["tasks"])
        self.process = process.double()
        self.units = units or Units(self.width, self.tasks)
        self.slots = slots_of(self.process, *([units] if units else []))
        free(self.slots)
        self.requires_grad_(False).eval()

    @classmethod
    def from_blueprint(
        cls, encoded: Tensor, hyperparameters: Tensor, like: "Prior | None" = None
    ) -> "Prior":
        """Rebuild a prior on the device of `hyperparameters`; copy a custom one from `like`."""
        if like is not None and like.blueprint == decode(encoded):
            return like.at(hyperparameters)
        blueprint = decode(encoded)
        if "custom" in blueprint and like is not None:
            raise InputError(
                f"Expected the prior {summarize(like.blueprint)}; got {summarize(blueprint)}."
            )
        if "custom" in blueprint:
            raise InputError(
                f"A custom prior ({summarize(blueprint)}) is code, which is never sent or stored. "
                "Pass a model of the same architecture as `like=`."
            )
        return _template(json.dumps(blueprint), max(len(hyperparameters), 1)).at(hyperparameters)

    def encode(self) -> Tensor:
        text = json.dumps(self.blueprint, sort_keys=True, separators=(",", ":"))
        return torch.tensor(list(text.encode()), dtype=torch.int8)

    @property
    def hyperparameters(self) -> Tensor:
        return self._flatten([slot.tensor.detach() for slot in self.slots])

    @property
    def is_logarithm(self) -> Tensor:
        """Which entries of `hyperparameters` are logarithms, and so have no units."""
        flags = [
            torch.full_like(slot.tensor, slot.positive or slot.name.startswith("log_"))
            for slot in self.slots
        ]
        return self._flatten(flags).bool()

    def by_name(self) -> dict[str, Tensor]:
        """Name the actual values as GPyTorch's tutorials and BoTorch's models do."""
        paths = {module: name for name, module in self.process.named_modules()}
        found = {}
        for slot in self.slots:
            if slot.module is not self.units:
                path = re.sub(r"^mean\b", "mean_module", paths[slot.module])
                path = re.sub(r"^kernel\b", "covar_module", path)
                name = f"{path}.{slot.name.removeprefix('raw_')}".lstrip(".")
                found[name] = slot.read().exp() if slot.positive else slot.read().clone()
        if self.blueprint.get("units"):
            found["input_transform.offset"] = self.units.offset.detach().clone()
            found["input_transform.coefficient"] = self.units.log_stretch.exp()
            found["outcome_transform.means"] = self.units.shift.detach().clone()
            found["outcome_transform.stdvs"] = self.units.scale
        return found

    def at(self, hyperparameters: Tensor) -> "Prior":
        """Return a copy with these hyperparameters, on their device."""
        if hyperparameters.shape != self.hyperparameters.shape:
            raise InputError(
                f"hyperparameters: expected shape {tuple(self.hyperparameters.shape)}, "
                f"got {tuple(hyperparameters.shape)}."
            )
        other = copy.deepcopy(self).to(hyperparameters.device)
        other.assign(hyperparameters)
        return other

    def assign(self, hyperparameters: Tensor) -> None:
        """Take these hyperparameters in place, and forget any gradient."""
        for slot, value in split(hyperparameters.detach(), self.slots):
            slot.tensor.data, slot.tensor.grad = value.double().clone(), None

    def tracking_gradient(self) -> "Prior":
        """Return a copy in which `backward` accumulates into `gradient`."""
        return copy.deepcopy(self).requires_grad_(True)

    @property
    def gradient(self) -> Tensor:
        tensors = [slot.tensor for slot in self.slots]
        return self._flatten([torch.zeros_like(t) if t.grad is None else t.grad for t in tensors])

    def mean(self, x: Tensor) -> Tensor:
        """(..., N, D) to (*tasks, N)."""
        return self.units.shift[..., None] + self.units.scale[..., None] * self._forward(x).mean

    def variance(self, x: Tensor) -> Tensor:
        """(..., N, D) to (*tasks, N)."""
        lazy = self._forward(x).lazy_covariance_matrix
        return self.units.scale[..., None] ** 2 * lazy.diagonal(dim1=-2, dim2=-1)

    def covariance(self, a: Tensor, b: Tensor | None = None) -> Tensor:
        """(..., A, D) and (..., B, D) to (*tasks, A, B). `b` defaults to `a`."""
        if b is None:
            lazy = self._forward(a).lazy_covariance_matrix
        else:
            # A custom process offers only `forward`; slicing its lazy result computes one block.
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            both = torch.cat([x.expand(*batch, -1, -1) for x in (a, b)], dim=-2)
            count = a.shape[-2]
            lazy = self._forward(both).lazy_covariance_matrix[..., :count, count:]
        return self.units.scale[..., None, None] ** 2 * lazy.to_dense()

    def signature(self, points: Tensor) -> Tensor:
        """Return the mean and covariance near the first few `points`, as (*tasks, 1 + P, P).

        A custom prior's blueprint lists only its parameters. This tells apart two whose code or
        constants differ, such as a Matérn's nu.
        """
        near = points.reshape(-1, self.width)[:4]
        probe = torch.cat([near, near.lerp(near.roll(1, 0), 0.25)])
        return torch.cat([self.mean(probe)[..., None, :], self.covariance(probe)], dim=-2)

    def require_signature(self, points: Tensor, signature: Tensor) -> None:
        """Raise unless this is the prior that gave `signature`, up to float32's rounding."""
        own = self.signature(points)
        variance = diagonal(own[..., 1:, :]).amax(-1)[..., None, None]
        slack = 1e-3 * variance.expand_as(own).clone()
        slack[..., :1, :] = 1e-3 * variance.sqrt() + 1e-5 * own[..., :1, :].abs()
        if own.shape != signature.shape or not ((own - signature).abs() <= slack).all():
            raise InputError(
                "Expected custom models that differ only in their parameters and buffers, got "
                "another mean or covariance from the same ones. Use the same code and options in "
                "every model, and keep any constant that differs with register_buffer."
            )

    def _forward(self, x: Tensor) -> MultivariateNormal:
        batch = np.broadcast_shapes(x.shape[:-2], self.tasks)  # many times faster than torch's
        with gpytorch.settings.lazily_evaluate_kernels(True):
            return self.process.forward(self.units.inward(x).expand(*batch, -1, -1))

    def _flatten(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([self.units.offset.new_zeros(0), *(t.reshape(-1) for t in tensors)])


@lru_cache(maxsize=8)  # every round of a run asks for the same one, and only ever copies it
def _template(text: str, num_hyperparameters: int) -> Prior:
    blueprint = json.loads(text)
    try:
        mean, kernel = (build(blueprint[part], num_hyperparameters) for part in ("mean", "kernel"))
        units = Units(blueprint["width"], tuple(blueprint["tasks"])) if blueprint["units"] else None
        return Prior(MeanAndKernel(mean, kernel), blueprint, units)
    except Exception as error:  # GPyTorch's constructors raise errors of many kinds
        raise InputError(f"blueprint: expected a mean and a kernel ({error!r}).") from error


def decode(encoded: Tensor) -> dict[str, Any]:
    """Read the blueprint that `Prior.encode` wrote, and check the sizes that it declares."""
    try:
        if encoded.is_floating_point() or encoded.ndim != 1 or len(encoded) > 2**16:
            raise ValueError("not a short vector of bytes")
        blueprint = json.loads(bytes(encoded.tolist()))
        sizes = [blueprint["width"], *blueprint["tasks"]]
        if len(sizes) > 2 or not all(type(size) is int and 0 < size <= 2**20 for size in sizes):
            raise ValueError("impossible sizes")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"blueprint: expected a prior's structure as JSON ({error!r}).") from error
    return blueprint


def summarize(blueprint: dict[str, Any]) -> str:
    """Put a blueprint in words, for an error message."""

    def words(part: dict[str, Any]) -> str:
        inner = [words(child) for child in part.get("parts", [])]
        inner += [f"{key}={value}" for key, value in part.items() if key not in ("class", "parts")]
        return f"{part['class']}({', '.join(inner)})"

    if "custom" in blueprint:
        structure = str(blueprint["custom"])
    else:
        structure = f"{words(blueprint['mean'])} with {words(blueprint['kernel'])}"
    tasks = "".join(f" and {count} tasks" for count in blueprint["tasks"])
    transforms = ", with transforms" if blueprint.get("units") else ""
    return f"{structure} on {blueprint['width']} features{tasks}{transforms}"
