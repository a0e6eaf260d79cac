"""Exact GPs with an `InducingPointKernel`, whose posterior is computed from the rows they keep."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from gpytorch.kernels import InducingPointKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.means import ZeroMean
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import KernelLinearOperator
from torch import Tensor

from torch_spahm.gp._maths.hyperparameters import Slot, slots_of
from torch_spahm.gp._maths.posterior import Basis, LazyCovariance, Posterior
from torch_spahm.gp._maths.prior import MeanAndKernel, Prior
from torch_spahm.gp._maths.sums import row_sums
from torch_spahm.gp._models.view import ModelView, UnsupportedModelError

_BUFFERS = ("fused_mean", "fused_root", "fused_jitter", "fused_for")


class SGPRView(ModelView):
    forgets_own = False

    def __init__(self, model: Any, core: Any, likelihood: Any) -> None:
        name = type(core).__name__
        kernels = [m for m in core.modules() if isinstance(m, InducingPointKernel)]
        if len(kernels) != 1:
            raise UnsupportedModelError(
                f"{name}: expected one InducingPointKernel in an ExactGP, got {len(kernels)}."
            )
        kernel = kernels[0]
        if type(kernel) not in (InducingPointKernel, FusedKernel):
            raise UnsupportedModelError(f"{type(kernel).__name__} is not supported.")
        if not isinstance(core.likelihood, GaussianLikelihood | FixedNoiseGaussianLikelihood):
            raise UnsupportedModelError(
                f"{type(core.likelihood).__name__} is not supported with an InducingPointKernel: "
                "expected GaussianLikelihood or FixedNoiseGaussianLikelihood."
            )
        if core.train_targets is None or len(core.train_inputs or ()) != 1:
            raise UnsupportedModelError(
                f"{name}: expected one tensor of training inputs, and targets, in the model."
            )
        x, y = core.train_inputs[0], core.train_targets
        batches = x.shape[:-2], y.shape[:-1], kernel.inducing_points.shape[:-2]
        tasks = torch.broadcast_shapes(*batches, kernel.base_kernel.batch_shape)
        super().__init__(model, core, core.likelihood, kernel, tuple(tasks))
        if not self._kernel_sees_inputs(x[..., :8, :].detach().double()):
            raise UnsupportedModelError(
                f"{name}: expected the InducingPointKernel to be the outermost kernel and to act "
                "on the model's own inputs, with no active_dims or feature extractor before it."
            )

    def posterior(self) -> Posterior:
        return self.holder.posterior(self.prior()) if self._holds_fused() else self.own_posterior()

    def own_posterior(self) -> Posterior:
        rows = super().stored_rows()
        assert rows is not None
        x, y, scale = rows[0], rows[1].movedim(0, -1), self.units.scale
        basis = Basis(self.prior(), self.points)
        noise = self.likelihood.noise.detach().to(y) * scale[..., None] ** 2
        sums = row_sums(basis, x, y, noise.reciprocal().expand_as(y))
        return sums.posterior(basis, torch.ones_like(scale))

    def stored_rows(self) -> tuple[Tensor, Tensor] | None:
        """Return the rows, unless each task has its own inputs."""
        rows = super().stored_rows()
        if rows is None or rows[0].ndim == 2:
            return rows
        return (rows[0][0], rows[1]) if (rows[0] == rows[0][0]).all() else None

    def move_points(self, points: Tensor) -> None:
        if self._holds_fused():
            super().move_points(points)
        else:
            self._release()
            self.place(self.units.inward(points))

    def hold(self, posterior: Posterior, points: Tensor) -> None:
        self.place(self.units.inward(points))
        moved = posterior.moved(self.points)
        fingerprint = _fingerprint(self.holder, slots_of(self.core))
        values = (moved.mean, moved.root, moved.basis.jitter / self.units.scale**2, fingerprint)
        self._install(dict(zip(_BUFFERS, values, strict=True)))

    def resize_for(self, state: Mapping[str, Tensor], prefix: str) -> None:
        self._release()
        self.place(state[f"{prefix}inducing_points"])
        if all(prefix + name in state for name in _BUFFERS):
            self._install({name: state[prefix + name] for name in _BUFFERS})

    def place(self, points: Tensor) -> None:
        super().place(points)
        # `deepcopy` leaves the kernel in train mode, pointing at the original's likelihood.
        self.holder.likelihood = self.core.likelihood
        self.holder.train(self.core.training)

    def _kernels(self) -> list[Any]:
        return [self.holder.base_kernel]

    def _by_row(self, targets: Tensor) -> Tensor:
        return targets.expand(*self.tasks, -1).movedim(-1, 0)

    def _holds_fused(self) -> bool:
        return isinstance(self.holder, FusedKernel) and self.holder.is_current()

    def _install(self, buffers: Mapping[str, Tensor]) -> None:
        self.holder.__class__ = FusedKernel
        self.holder.prior_slots = slots_of(self.core)
        for name, value in buffers.items():
            self.holder.register_buffer(name, value.to(self.device, copy=True))

    def _release(self) -> None:
        if isinstance(self.holder, FusedKernel):
            self.holder.__class__ = InducingPointKernel
            for name in (*_BUFFERS, "prior_slots"):
                delattr(self.holder, name)

    def _kernel_sees_inputs(self, x: Tensor) -> bool:
        if self.holder.active_dims is not None or x.shape[-1] != self.width:
            return False
        if not any(child is self.holder for child in self.core.children()):
            return False
        with torch.no_grad():
            through_model = self._bare_copy().double().eval().forward(x).covariance_matrix
            direct = copy.deepcopy(self.holder.base_kernel).double().eval()(x).to_dense()
        same_size = through_model.shape[-2:] == direct.shape[-2:]
        return same_size and torch.allclose(through_model, direct)


class FusedKernel(InducingPointKernel):
    """An `InducingPointKernel` that predicts with a given q(v) instead of the model's own rows.

    q is whitened, so it holds only while the points, the mean and the kernel stay as they were.
    Once training changes them, this is an ordinary `InducingPointKernel` again.
    """

    prior_slots: list[Slot]

    def is_current(self) -> bool:
        now, then = _fingerprint(self, self.prior_slots), self.fused_for.double()
        return now.shape == then.shape and torch.allclose(now, then, rtol=3e-7, atol=0)

    def posterior(self, prior: Prior) -> Posterior:
        points = prior.units.outward(self.inducing_points.detach().double())
        basis = Basis(prior, points, self.fused_jitter.double() * prior.units.scale**2)
        return Posterior(basis, self.fused_mean.double(), self.fused_root.double())

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **kwargs: Any) -> Any:
        if self.training or not self.is_current():
            return super().forward(x1, x2, diag=diag, **kwargs)
        if diag:
            return self.base_kernel(x1, x2, diag=True)
        # This operator keeps its inputs, which is how `_FusedPrediction` learns where to predict.
        return KernelLinearOperator(x1, x2, covar_func=self.base_kernel)

    def prediction_strategy(self, inputs: Any, prior: Any, labels: Tensor, likelihood: Any) -> Any:
        if self.is_current():
            return _FusedPrediction(self, labels.shape[-1:])
        warnings.warn(
            "This SGPR model has changed since it took the fused posterior, so it predicts from "
            "its own rows again. Fuse again to bring back what the other clients know.",
            stacklevel=2,
        )
        return super().prediction_strategy(inputs, prior, labels, likelihood)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedKernel":
        other = memo[id(self)] = type(self).__new__(type(self))
        state = {k: v for k, v in vars(self).items() if not k.startswith("_cached")}
        state["_added_loss_terms"] = dict.fromkeys(self._added_loss_terms)
        other.__dict__ = copy.deepcopy(state, memo)
        return other


class _FusedPrediction:
    """The part of GPyTorch's prediction strategy that `ExactGP.__call__` uses."""

    def __init__(self, kernel: FusedKernel, train_shape: torch.Size) -> None:
        self.train_shape, self.num_train = train_shape, train_shape.numel()
        points = kernel.inducing_points
        process = MeanAndKernel(ZeroMean(), copy.deepcopy(kernel.base_kernel))
        shape = {"width": points.shape[-1], "tasks": kernel.fused_mean.shape[:-1]}
        prior = Prior(process, shape).to(points.device)
        self.posterior = kernel.posterior(prior)

    def exact_prediction(
        self, test_mean: Tensor, test_test_covar: Any, test_train_covar: Any
    ) -> tuple[Tensor, LinearOperator]:
        x, posterior = test_test_covar.x1, self.posterior
        mean = test_mean + posterior.mean_at(x.double()).to(test_mean)
        if x.ndim > 2:
            return mean, to_linear_operator(posterior.covariance_at(x.double()).to(x))
        return mean, LazyCovariance(x, posterior.covariance_at, posterior.variance_at)

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """Like GPyTorch's own strategies, this cache is rebuilt rather than copied."""


def _fingerprint(kernel: Any, slots: list[Slot]) -> Tensor:
    tensors = (kernel.inducing_points, *(slot.tensor for slot in slots))
    return torch.cat([tensor.detach().double().reshape(-1) for tensor in tensors])
