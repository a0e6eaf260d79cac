"""Making an `ExactGP` predict with a fused posterior, and with the rows that it gains afterwards.

The model becomes an instance of a subclass of its own class, so all that its user wrote stays.
"""

import sys
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import gpytorch
import torch
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.gp._maths.hyperparameters import slots_of
from torch_spahm.gp._maths.posterior import Basis, Posterior
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._maths.process import Observed, Process, distribution_at
from torch_spahm.gp._models.bare import bare_copy

BUFFERS = ("fused_mean", "fused_root", "fused_jitter", "fused_for", "fused_rows")
"""A whitened q, what it holds for, and how many of the model's first rows are in it already."""


class Holding:
    """Goes before a user's class. The model has one module with `inducing_points` and `BUFFERS`."""

    prediction_strategy: Any  # GPyTorch drops it whenever the model or its rows change

    def __call__(self: Any, *inputs: Tensor, **options: Any) -> Any:
        if self.training or gpytorch.settings.prior_mode.on() or not (held := _prepared(self)):
            return super().__call__(*inputs, **options)  # type: ignore[misc]
        (x,) = inputs
        return distribution_at(held.process, x[:, None] if x.ndim == 1 else x, held.tasks)

    def get_fantasy_model(self, *rows: Any, **options: Any) -> Any:
        _prepared(self)
        return super().get_fantasy_model(*rows, **options)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (own_class(self),), super().__reduce_ex__(2)[2]


@cache
def holding(own: type) -> Any:
    kind = type(own)(own.__name__, (Holding, own), {"__module__": own.__module__})
    if sys.modules.get("botorch"):
        from torch_spahm.gp._models.paths import register

        register(kind)
    return kind


def own_class(model: Any) -> type:
    return type(model).__bases__[1] if isinstance(model, Holding) else type(model)


def _blank(own: type) -> Any:
    return object.__new__(holding(own))


def fingerprint(core: Any, holder: Any) -> Tensor:
    tensors = (holder.inducing_points, *(slot.tensor for slot in slots_of(core)))
    return torch.cat([tensor.detach().double().reshape(-1) for tensor in tensors])


def is_current(core: Any, holder: Any) -> bool:
    """q is whitened, so it holds only while the points, the mean and the kernel stay the same."""
    if not hasattr(holder, "fused_for"):
        return False
    now, then = fingerprint(core, holder), holder.fused_for.double()
    return now.shape == then.shape and torch.allclose(now, then, rtol=3e-7, atol=0)


def held_posterior(holder: Any, prior: Prior) -> Posterior:
    points = prior.units.outward(holder.inducing_points.detach().double())
    basis = Basis(prior, points, holder.fused_jitter.double() * prior.units.scale**2)
    return Posterior(basis, holder.fused_mean.double(), holder.fused_root.double())


def table(x: Tensor, y: Tensor) -> Tensor:
    """Put inputs (..., N, D) beside targets (..., N), as (..., N, D + 1) in float64."""
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-1])
    parts = [each.detach().double().expand(*batch, -1, -1) for each in (x, y[..., None])]
    return torch.cat(parts, dim=-1)


@dataclass(frozen=True)
class _Held:
    """The part of GPyTorch's prediction strategy that `get_fantasy_model` uses."""

    process: Process
    tasks: tuple[int, ...]
    likelihood: Any
    train_prior_dist = None

    def get_fantasy_strategy(
        self, inputs: list[Tensor], targets: Tensor, *_: Any, **options: Tensor
    ) -> "_Held":
        learned = getattr(self.likelihood, "second_noise", 0)
        noise = options["noise"] + learned if "noise" in options else self.likelihood.noise
        rows = inputs[0], targets, noise.detach().expand(*noise.shape[:-1], targets.shape[-1])
        process = Observed(self.process, *(each.double() for each in rows))
        return _Held(process, self.tasks, self.likelihood)

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """Like GPyTorch's own strategies, this cache is rebuilt rather than copied."""


def _prepared(core: Any) -> _Held | None:
    if core.prediction_strategy is None:
        (holder,) = (module for module in core.children() if hasattr(module, "fused_for"))
        if is_current(core, holder):
            core.prediction_strategy = _build(core, holder)
        else:
            warnings.warn(
                "This model has changed since it took the fused posterior, so it predicts from "
                "its own rows again. Fuse again to bring back what the other clients know.",
                stacklevel=3,
            )
    return held if isinstance(held := core.prediction_strategy, _Held) else None


def _build(core: Any, holder: Any) -> _Held:
    points, tasks = holder.inducing_points, tuple(holder.fused_mean.shape[:-1])
    prior = Prior(bare_copy(core), {"width": points.shape[-1], "tasks": tasks}).to(points.device)
    process: Process = held_posterior(holder, prior)
    x, y, noise = core.train_inputs[0], core.train_targets, core.likelihood.noise.detach()
    if (is_new := _new_rows(table(x, y), holder.held_rows.to(x.device))).any():
        if noise.shape[-1] != len(is_new) and hasattr(core.likelihood, "second_noise"):
            raise InputError(
                f"Expected a noise for each of {len(is_new)} rows in the "
                f"{type(core.likelihood).__name__}, got {noise.shape[-1]}."
            )
        noise = noise.expand(*noise.shape[:-1], len(is_new))
        rows = x[..., is_new, :], y[..., is_new], noise[..., is_new]
        process = Observed(process, *(each.detach().double() for each in rows))
    return _Held(process, tasks, core.likelihood)


def _new_rows(rows: Tensor, held: Tensor) -> Tensor:
    """Flag the rows, (N,), that the fused posterior does not hold. Both are from `table`."""
    count, slack = held.shape[-2], 1e-5 * held.abs().amax(-2, keepdim=True) + 1e-300
    if rows.shape[-2] >= count and ((rows[..., :count, :] - held).abs() <= slack).all():
        return torch.arange(rows.shape[-2], device=rows.device) >= count
    distance = torch.cdist(rows / slack, held / slack, p=torch.inf)
    is_same = distance.reshape(-1, *distance.shape[-2:]).amax(0) <= 1
    if gone := int((~is_same.any(0)).sum()):
        warnings.warn(
            f"{gone} of this model's rows were changed or removed, but its fused posterior still "
            "holds them as they were. Fuse again to leave them out.",
            stacklevel=5,
        )
    return ~is_same.any(1)
