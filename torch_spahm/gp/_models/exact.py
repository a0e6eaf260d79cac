"""`ExactGP`s, whose posterior is computed from the rows they keep, with inducing points or none."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from gpytorch.kernels import InducingPointKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from torch import Tensor

from torch_spahm.gp._maths.hyperparameters import HELD
from torch_spahm.gp._maths.points import most_informative
from torch_spahm.gp._maths.posterior import Basis, Posterior
from torch_spahm.gp._maths.sums import row_sums
from torch_spahm.gp._models import holding, transforms
from torch_spahm.gp._models.bare import bare_copy
from torch_spahm.gp._models.holding import BUFFERS
from torch_spahm.gp._models.sgpr import FusedKernel
from torch_spahm.gp._models.view import ModelView, UnsupportedModelError

_MOST_POINTS = 256  # of a site without its own; four such sites fill the default fused GP


def exact_view(model: Any, core: Any, likelihood: Any) -> "ExactView":
    name = type(core).__name__
    if not isinstance(core.likelihood, GaussianLikelihood | FixedNoiseGaussianLikelihood):
        raise UnsupportedModelError(
            f"{type(core.likelihood).__name__} is not supported in an ExactGP: expected "
            "GaussianLikelihood or FixedNoiseGaussianLikelihood."
        )
    if core.train_targets is None or len(core.train_inputs or ()) != 1:
        raise UnsupportedModelError(
            f"{name}: expected one tensor of training inputs, and targets, in the model."
        )
    kernels = [m for m in core.modules() if isinstance(m, InducingPointKernel)]
    if len(kernels) > 1:
        raise UnsupportedModelError(
            f"{name}: expected at most one InducingPointKernel, got {len(kernels)}."
        )
    return SGPRView(model, core, kernels[0]) if kernels else DenseView(model, core)


class ExactView(ModelView):
    forgets_own = False

    def __init__(self, model: Any, core: Any, holder: Any, *batches: torch.Size) -> None:
        x, y = core.train_inputs[0], core.train_targets
        tasks = torch.broadcast_shapes(x.shape[:-2], y.shape[:-1], *batches)
        super().__init__(model, core, core.likelihood, holder, tuple(tasks))

    def posterior(self) -> Posterior:
        if holding.is_current(self.core, self.holder):
            return holding.held_posterior(self.holder, self.prior())
        return self.own_posterior()

    def own_posterior(self) -> Posterior:
        rows = super().stored_rows()
        assert rows is not None
        x, y, scale = rows[0], rows[1].movedim(0, -1), self.units.scale
        basis = self._own_basis(x)
        noise = self.likelihood.noise.detach().to(y) * scale[..., None] ** 2
        sums = row_sums(basis, x, y, noise.reciprocal().expand_as(y))
        return sums.posterior(basis, torch.ones_like(scale))

    def stored_rows(self) -> tuple[Tensor, Tensor] | None:
        """Return the rows, unless each task has its own inputs."""
        rows = super().stored_rows()
        if rows is None or rows[0].ndim == 2:
            return rows
        return (rows[0][0], rows[1]) if (rows[0] == rows[0][0]).all() else None

    def hold(self, posterior: Posterior, points: Tensor) -> None:
        self.place(self.units.inward(points))
        moved, mark = posterior.moved(self.points), holding.fingerprint(self.core, self.holder)
        values = moved.mean, moved.root, moved.basis.jitter / self.units.scale**2, mark
        self._install(dict(zip(BUFFERS, values, strict=False)))

    def move_points(self, points: Tensor) -> None:
        count = self.holder.fused_rows
        super().move_points(points)
        self.holder.fused_rows = count

    def resize_for(self, state: Mapping[str, Tensor], prefix: str) -> None:
        self._release()
        if prefix + BUFFERS[0] in state:
            self._install(
                {name: state[prefix + name] for name in BUFFERS if prefix + name in state}
            )

    def _own_basis(self, x: Tensor) -> Basis:
        return Basis(self.prior(), self.points)

    def _by_row(self, targets: Tensor) -> Tensor:
        return targets.expand(*self.tasks, -1).movedim(-1, 0)

    def _install(self, buffers: Mapping[str, Tensor]) -> None:
        self.core.__class__ = holding.holding(holding.own_class(self.core))
        count = torch.tensor(self.core.train_targets.shape[-1])
        for name, value in {"fused_rows": count, **buffers}.items():
            self.holder.register_buffer(name, value.to(self.device, copy=True))
        transforms.freeze_inputs(self.model)

    def settle(self) -> None:
        if hasattr(self.holder, "fused_rows"):
            rows = holding.table(self._core_inputs(), self.core.train_targets)
            self.holder.held_rows = rows[..., : int(self.holder.fused_rows), :]

    def _core_inputs(self) -> Tensor:
        x = self.core.train_inputs[0].detach()
        if transforms.holds_raw_inputs(self.core):
            units = transforms.read_units(
                self.model, x.shape[-1], self.core.train_targets.shape[:-1]
            )
            return units.to(x.device).inward(x).to(x)
        return x

    def _release(self) -> None:
        self.core.__class__ = holding.own_class(self.core)
        for name in (*BUFFERS, "held_rows"):
            if hasattr(self.holder, name):
                delattr(self.holder, name)


class DenseView(ExactView):
    """A model with no inducing points. Its rows serve as those, until it takes a fused GP."""

    def __init__(self, model: Any, core: Any) -> None:
        if (holder := getattr(core, HELD, None)) is None:
            self.model, self.core, holder = model, core, torch.nn.Module()
            holder.register_buffer("inducing_points", self._core_inputs())
        super().__init__(model, core, holder)

    @property
    def learns_points(self) -> bool:
        return True

    @property
    def prefix(self) -> str:
        return f"{HELD}."

    def move_points(self, points: Tensor) -> None:
        if not holding.is_current(self.core, self.holder):
            raise UnsupportedModelError(
                f"{type(self.core).__name__} has no inducing points to move: expected an "
                "InducingPointKernel, or a model that has taken a fused GP."
            )
        super().move_points(points)

    def place(self, points: Tensor) -> None:
        self.holder.inducing_points = points.detach().to(self.core.train_inputs[0], copy=True)

    def resize_for(self, state: Mapping[str, Tensor], prefix: str) -> None:
        if (points := state.get(f"{prefix}inducing_points")) is not None:
            self.place(points)
        super().resize_for(state, prefix)

    def _own_basis(self, x: Tensor) -> Basis:
        prior, rows = self.prior(), x.reshape(-1, self.width).unique(dim=0)
        rows = rows[:: -(-len(rows) // (16 * _MOST_POINTS))]
        if len(rows) > _MOST_POINTS:
            rows = rows[most_informative(prior, rows, torch.ones_like(rows[:, 0]), _MOST_POINTS)]
        return Basis(prior, rows)

    def _install(self, buffers: Mapping[str, Tensor]) -> None:
        self.core.add_module(HELD, self.holder)
        super()._install(buffers)

    def _release(self) -> None:
        super()._release()
        self.core._modules.pop(HELD, None)


class SGPRView(ExactView):
    def __init__(self, model: Any, core: Any, kernel: Any) -> None:
        if type(kernel) not in (InducingPointKernel, FusedKernel):
            raise UnsupportedModelError(f"{type(kernel).__name__} is not supported.")
        batches = kernel.inducing_points.shape[:-2], kernel.base_kernel.batch_shape
        super().__init__(model, core, kernel, *batches)
        if not self._kernel_sees_inputs(core.train_inputs[0][..., :8, :].detach().double()):
            raise UnsupportedModelError(
                f"{type(core).__name__}: expected the InducingPointKernel to be the outermost "
                "kernel and to act on the model's own inputs, with no active_dims or feature "
                "extractor before it."
            )

    def move_points(self, points: Tensor) -> None:
        if holding.is_current(self.core, self.holder):
            super().move_points(points)
        else:
            self._release()
            self.place(self.units.inward(points))

    def resize_for(self, state: Mapping[str, Tensor], prefix: str) -> None:
        self.place(state[f"{prefix}inducing_points"])
        super().resize_for(state, prefix)

    def place(self, points: Tensor) -> None:
        super().place(points)
        # `deepcopy` leaves the kernel in train mode, pointing at the original's likelihood.
        self.holder.likelihood = self.core.likelihood
        self.holder.train(self.core.training)

    def _kernels(self) -> list[Any]:
        return [self.holder.base_kernel]

    def _install(self, buffers: Mapping[str, Tensor]) -> None:
        self.holder.__class__ = FusedKernel
        super()._install(buffers)

    def _release(self) -> None:
        super()._release()
        self.holder.__class__ = InducingPointKernel

    def _kernel_sees_inputs(self, x: Tensor) -> bool:
        if self.holder.active_dims is not None or x.shape[-1] != self.width:
            return False
        if not any(child is self.holder for child in self.core.children()):
            return False
        with torch.no_grad():
            through_model = bare_copy(self.core).double().eval().forward(x).covariance_matrix
            direct = copy.deepcopy(self.holder.base_kernel).double().eval()(x).to_dense()
        same_size = through_model.shape[-2:] == direct.shape[-2:]
        return same_size and torch.allclose(through_model, direct)
