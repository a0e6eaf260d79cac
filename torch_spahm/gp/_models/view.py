"""What all the families of GPyTorch model have in common."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gpytorch
import torch
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.gp._maths.blueprint import build, describe
from torch_spahm.gp._maths.hyperparameters import Slot, slots_of, split
from torch_spahm.gp._maths.posterior import Posterior
from torch_spahm.gp._maths.prior import MeanAndKernel, Prior, Units, summarize
from torch_spahm.gp._models import transforms
from torch_spahm.gp._models.bare import bare_copy
from torch_spahm.gp._models.likelihoods import learned_mixing
from torch_spahm.gp._models.noise import read_noise, write_noise

OWN_UPLOAD, FEATURE_NAMES = "own_upload", "feature_names_json"
RECORDS = (OWN_UPLOAD, FEATURE_NAMES)
"""Buffers of bytes on a model's `holder`, so that they travel with its state dict."""


class UnsupportedModelError(InputError, TypeError):
    """A model that cannot be read or changed correctly. It has been left as it was."""


class ModelView(ABC):
    """A user's model, read and written in the units of the user's own inputs and targets.

    Attributes:
        model: What the user passed.
        core: The GPyTorch GP within it, which differs only for BoTorch's wrapper.
        holder: The module that has `inducing_points`.
        tasks: (T,) for a batch of T latent functions, else ().
    """

    forgets_own = True
    """Whether the model's own evidence is lost among the others' once it holds a fused GP."""

    def __init__(
        self, model: Any, core: Any, likelihood: Any, holder: Any, tasks: tuple[int, ...]
    ) -> None:
        self.model, self.core, self.holder, self.tasks = model, core, holder, tasks
        self.width: int = holder.inducing_points.shape[-1]
        own = [m for m in model.children() if isinstance(m, gpytorch.likelihoods.Likelihood)]
        self.likelihood = own[0] if likelihood is None and own else likelihood
        if len(tasks) > 1 or tuple(holder.inducing_points.shape[:-2]) not in ((), (1,), tasks):
            raise UnsupportedModelError(
                f"{type(core).__name__}: expected at most one batch dimension, which the points "
                f"share or lack; got {tasks}, with inducing points of shape "
                f"{tuple(holder.inducing_points.shape)}."
            )
        if name := transforms.unsupported_transform(model):
            raise UnsupportedModelError(
                f"The transform {name} is not supported: expected Normalize, InputStandardize or "
                "Standardize, over every column. Transform the data instead."
            )

    @abstractmethod
    def posterior(self) -> Posterior:
        """Read what the model knows."""

    @abstractmethod
    def hold(self, posterior: Posterior, points: Tensor) -> None:
        """Make the model predict with `posterior`, of the model's own prior, from `points`."""

    @abstractmethod
    def resize_for(self, state: Mapping[str, Tensor], prefix: str) -> None:
        """Reshape `holder`, whose keys start with `prefix`, so that `state` loads."""

    def move_points(self, points: Tensor) -> None:
        self.hold(self.posterior(), points)

    def settle(self) -> None:  # noqa: B027
        """Finish a change, once the parameters and the transforms are as they will stay."""

    def own_posterior(self) -> Posterior:
        """Read what the model knows from its own rows, unless it `forgets_own`."""
        return self.posterior()

    def require_fusable(self) -> None:
        """Raise unless the model's latent functions can mean the same as another client's."""
        mixing = learned_mixing(self.likelihood)
        if mixing is not None and mixing.shape != 2 * self.tasks:
            raise UnsupportedModelError(
                f"SoftmaxLikelihood mixes {mixing.shape[1]} latent functions into {len(mixing)} "
                "classes by weights that each client learns in its own way. Give the model one "
                "latent function a class."
            )

    def record(self, name: str) -> bytes | None:
        stored = getattr(self.holder, name, None)
        return None if stored is None else stored.numpy(force=True).tobytes()

    def set_record(self, name: str, value: bytes | None) -> None:
        self.holder._buffers.pop(name, None)
        if value is not None:
            stored = torch.frombuffer(bytearray(value), dtype=torch.uint8)
            self.holder.register_buffer(name, stored.to(self.device))

    @property
    def feature_names(self) -> list[str] | None:
        return json.loads(self.record(FEATURE_NAMES) or "null")

    @feature_names.setter
    def feature_names(self, names: list[str] | None) -> None:
        self.set_record(FEATURE_NAMES, json.dumps(names).encode() if names else None)

    @property
    def is_trained(self) -> bool:
        return bool(getattr(self.holder, "variational_params_initialized", True))

    @property
    def learns_points(self) -> bool:
        return self.holder.inducing_points.requires_grad

    @property
    def prefix(self) -> str:
        """What the keys of `holder` start with, in the model's state dict."""
        return next(f"{name}." for name, m in self.model.named_modules() if m is self.holder)

    @property
    def device(self) -> torch.device:
        return self.holder.inducing_points.device

    @property
    def units(self) -> Units:
        return transforms.read_units(self.model, self.width, self.tasks).to(self.device)

    @property
    def points(self) -> Tensor:
        points = self.units.outward(self.holder.inducing_points.detach().double())
        return points[0] if points.ndim == 3 and len(points) == 1 else points

    @property
    def noise(self) -> Tensor | None:
        noise = read_noise(self.likelihood, self.tasks)
        return None if noise is None else noise.to(self.device) * self.units.scale**2

    def stored_rows(self) -> tuple[Tensor, Tensor] | None:
        """Return the training inputs (N, D) and targets (N, *tasks), if the model keeps them."""
        inputs = getattr(self.core, "train_inputs", None)
        targets = getattr(self.core, "train_targets", None)
        if not inputs or targets is None:
            return None
        x, y = (values.detach().to(self.device, torch.float64) for values in (inputs[0], targets))
        units = self.units
        x = x if transforms.holds_raw_inputs(self.core) else units.outward(x)
        return x, self._by_row(y) * units.scale + units.shift

    def prior(self) -> Prior:
        if not all(parameter.isfinite().all() for parameter in self.core.parameters()):
            raise InputError("Expected a model with finite parameters, got NaN or infinity.")
        return self.prior_and_slots()[0]

    def limits(self) -> Tensor:
        """Return the least and the most that each of the prior's hyperparameters may be, (2, P)."""
        prior, slots = self.prior_and_slots()
        limits = prior.hyperparameters.repeat(2, 1)
        if own := [slot.limits() for slot in slots]:
            limits[:, : sum(each.shape[1] for each in own)] = torch.cat(own, dim=1)
        return limits

    def adopt(self, prior: Prior, noise: Tensor | None) -> None:
        """Take on the hyperparameters of a prior of the same structure, and a noise variance."""
        own, slots = self.prior_and_slots()
        if own.blueprint != prior.blueprint:
            raise UnsupportedModelError(
                f"Expected a model with the fused GP's prior, {summarize(prior.blueprint)}; "
                f"got {summarize(own.blueprint)}."
            )
        size = sum(slot.tensor.numel() for slot in slots)
        for slot, value in split(prior.hyperparameters[:size], slots):
            slot.write(value)
        with transforms.changing_units(self.model, self.width, self.tasks):
            transforms.write_units(self.model, prior.units)
        pairs = zip(self.units.parameters(), prior.units.parameters(), strict=True)
        if not all(_close(got, wanted, atol=1e-6) for got, wanted in pairs):
            raise UnsupportedModelError(
                "Expected a model with the same kinds of input and outcome transform as the "
                "models that were fused."
            )
        if noise is not None:
            write_noise(self.likelihood, noise / prior.units.scale**2)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Clear every cache after the block, or undo the block if it raises."""
        roots = [self.model] if self.likelihood is None else [self.model, self.likelihood]
        modules = [
            (module, type(module), {k: _shallow(v) for k, v in vars(module).items()})
            for root in roots
            for module in root.modules()
        ]
        tensors = [(t, t.detach().clone()) for r in roots for t in (*r.parameters(), *r.buffers())]
        try:
            yield
            self.settle()
            self.clear_caches()
        except BaseException:
            for module, kind, attributes in modules:
                module.__class__, module.__dict__ = kind, attributes
            for tensor, value in tensors:
                tensor.data.copy_(value)
            raise

    def clear_caches(self) -> None:
        for module in self.model.modules():
            if isinstance(module, gpytorch.Module):
                module._clear_cache()

    def place(self, points: Tensor) -> None:
        """Install a copy of `points`, in the core's units, as the kind of tensor that was there."""
        old = self.holder.inducing_points
        batch = torch.broadcast_shapes(old.shape[:-2], points.shape[:-2])
        new = points.detach().expand(*batch, -1, -1)
        new = new.to(old).clone(memory_format=torch.contiguous_format)
        is_parameter = isinstance(old, torch.nn.Parameter)
        self.holder.inducing_points = (
            torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
        )

    def _by_row(self, targets: Tensor) -> Tensor:
        """Lay out stored targets as (N, *tasks)."""
        return targets

    def _kernels(self) -> list[Any]:
        kernels = [m for m in self.core.children() if isinstance(m, gpytorch.kernels.Kernel)]
        inner = {id(part) for kernel in kernels for part in list(kernel.modules())[1:]}
        return [kernel for kernel in kernels if id(kernel) not in inner]

    def prior_and_slots(self) -> tuple[Prior, list[Slot]]:
        """Copy the prior, and list where its hyperparameters are in the model itself.

        `forward` defines the prior. Where it proves to be one known mean and one known kernel, the
        copy is rebuilt from their description, and so needs nothing of the user's classes.
        """
        rescaled = transforms.has_transforms(self.model)
        shape = {"width": self.width, "tasks": list(self.tasks), "units": rescaled}

        def make(process: Any, structure: dict[str, Any]) -> Prior:
            return Prior(process, shape | structure, self.units if rescaled else None).to(
                self.device
            )

        slots = slots_of(self.core)
        layout = [[type(s.module).__name__, s.name, list(s.tensor.shape)] for s in slots]
        custom = make(bare_copy(self.core), {"custom": layout})
        means = [m for m in self.core.children() if isinstance(m, gpytorch.means.Mean)]
        try:
            (mean,), (kernel,) = means, self._kernels()
            structure = {"mean": describe(mean), "kernel": describe(kernel)}
        except (LookupError, ValueError):
            return custom, slots
        known_slots = slots_of(mean, kernel)
        values = [slot.read().reshape(-1) for slot in known_slots]
        values += [value.reshape(-1) for value in self.units.parameters() if rescaled]
        known = make(MeanAndKernel(*(build(p, 2**31) for p in structure.values())), structure)
        if sum(map(len, values)) == len(known.hyperparameters):
            known = known.at(torch.cat(values))
            near = self.points[..., :8, :]
            probe = torch.cat([near, 1.1 * near + 0.1, -7 * near], dim=-2)
            if _close(known.mean(probe), custom.mean(probe)) and _close(
                known.covariance(probe), custom.covariance(probe)
            ):
                return known, known_slots
        return custom, slots


def _shallow(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, dict | set) else value


def _close(a: Tensor, b: Tensor, atol: float = 1e-12) -> bool:
    return torch.allclose(a, b.to(a.device), rtol=1e-6, atol=atol)
