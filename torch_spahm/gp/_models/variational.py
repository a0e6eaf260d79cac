"""Models with a whitened or unwhitened variational strategy."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from gpytorch import settings, variational
from torch import Tensor

from torch_spahm.gp._maths.linalg import eye_like, root_of_inverse, solve_lower, times
from torch_spahm.gp._maths.posterior import Basis, Posterior
from torch_spahm.gp._models.jitter import BUFFER, release_jitter, store_jitter
from torch_spahm.gp._models.view import ModelView, UnsupportedModelError

_Cholesky = variational.CholeskyVariationalDistribution
_Natural = variational.NaturalVariationalDistribution
_TrilNatural = variational.TrilNaturalVariationalDistribution
_MeanField = variational.MeanFieldVariationalDistribution
_Delta = variational.DeltaVariationalDistribution
_WRAPPERS = (
    variational.IndependentMultitaskVariationalStrategy,
    variational.LMCVariationalStrategy,
)
_Unwhitened = variational.UnwhitenedVariationalStrategy


class CholeskyStrategy(_Unwhitened):  # type: ignore[misc,valid-type]
    """Past 800 points GPyTorch turns to conjugate gradients, which fail where points lie close."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        with settings.max_cholesky_size(self.inducing_points.shape[-2]):
            return super().__call__(*inputs, **options)

    def kl_divergence(self) -> Tensor:
        with settings.max_cholesky_size(self.inducing_points.shape[-2]):
            return super().kl_divergence()


_STRATEGIES = (variational.VariationalStrategy, _Unwhitened, CholeskyStrategy)


class VariationalView(ModelView):
    def __init__(self, model: Any, core: Any, likelihood: Any) -> None:
        strategy = core.variational_strategy
        if isinstance(strategy, _WRAPPERS):
            strategy = strategy.base_variational_strategy
        if type(strategy) not in _STRATEGIES:
            raise UnsupportedModelError(
                f"{type(strategy).__name__} is not supported: expected VariationalStrategy or "
                "UnwhitenedVariationalStrategy."
            )
        distribution = strategy._variational_distribution
        if type(distribution) not in (_Cholesky, _Natural, _TrilNatural, _MeanField, _Delta):
            raise UnsupportedModelError(
                f"{type(distribution).__name__} is not supported: expected one of GPyTorch's five "
                "variational distributions."
            )
        self.whitened = type(strategy) is variational.VariationalStrategy
        super().__init__(model, core, likelihood, strategy, tuple(distribution.batch_shape))

    def require_fusable(self) -> None:
        super().require_fusable()
        if isinstance(self.core.variational_strategy, variational.LMCVariationalStrategy):
            raise UnsupportedModelError(
                "LMCVariationalStrategy cannot be fused: each client mixes its latent functions in "
                "its own way. Use IndependentMultitaskVariationalStrategy."
            )

    def posterior(self) -> Posterior:
        if self.whitened and not self.holder.updated_strategy:
            raise UnsupportedModelError(
                "This VariationalStrategy was loaded without its buffers, so GPyTorch would whiten "
                "its parameters a second time. Load a whole state_dict(), not named_parameters()."
            )
        basis = Basis(self.prior(), self.points, self.holder.jitter_val * self.units.scale**2)
        if not self.holder.variational_params_initialized:  # GPyTorch will start q at the prior
            root = eye_like(basis.lower).expand_as(basis.lower)
            return Posterior(basis, torch.zeros_like(root[..., 0]), root)
        mean, root = _read(self.holder._variational_distribution)
        if not self.whitened:
            units = self.units
            mean = mean * units.scale[..., None] + units.shift[..., None]
            centred = mean - basis.prior.mean(basis.points)
            mean = solve_lower(basis.lower, centred[..., None])[..., 0]
            root = solve_lower(basis.lower, root * units.scale[..., None, None])
        return Posterior(basis, mean, root)

    def hold(self, posterior: Posterior, points: Tensor) -> None:
        strategy, units = self.holder, self.units
        self.place(units.inward(points))
        store_jitter(strategy, self._jitter_above_rounding(posterior))
        moved = posterior.moved(self.points, strategy.jitter_val * units.scale**2)
        mean, root = moved.mean, moved.root
        if not self.whitened:
            mean, root = moved.unwhitened()
            mean = (mean - units.shift[..., None]) / units.scale[..., None]
            root = root / units.scale[..., None, None]
        old = type(strategy._variational_distribution)
        kind = _Cholesky if old in (_MeanField, _Delta) else old
        _write(self._new_distribution(kind), mean, root)
        strategy.variational_params_initialized.fill_(1)
        if self.whitened:
            strategy.updated_strategy.fill_(True)
        self._verify(moved)
        if kind is not old:
            warnings.warn(
                f"{old.__name__} cannot hold the covariance at the new points, so the model now "
                "has a CholeskyVariationalDistribution.",
                stacklevel=4,
            )

    def resize_for(self, state: Mapping[str, Tensor], prefix: str) -> None:
        self.place(state[f"{prefix}inducing_points"])
        kind = self._given_kind()
        is_full = f"{prefix}_variational_distribution.chol_variational_covar" in state
        self._new_distribution(_Cholesky if is_full and kind in (_MeanField, _Delta) else kind)
        if prefix + BUFFER in state:
            store_jitter(self.holder, float(state[prefix + BUFFER]))
        else:
            release_jitter(self.holder)

    def place(self, points: Tensor) -> None:
        super().place(points)
        if not self.whitened:
            self.holder.__class__ = CholeskyStrategy

    def _given_kind(self) -> Any:
        """Return the class of distribution that the model was built with, before any widening."""
        return getattr(self.holder, "_given_kind", type(self.holder._variational_distribution))

    def _new_distribution(self, kind: Any) -> Any:
        old, points = self.holder._variational_distribution, self.holder.inducing_points
        new = kind(points.shape[-2], batch_shape=old.batch_shape, mean_init_std=old.mean_init_std)
        new.to(points).train(old.training)
        new.requires_grad_(any(parameter.requires_grad for parameter in old.parameters()))
        self.holder._given_kind = self._given_kind()
        self.holder._variational_distribution = new
        return new

    def _jitter_above_rounding(self, posterior: Posterior) -> float:
        """Fused points lie close, so in float32 the error in K_zz can exceed GPyTorch's jitter."""
        exact = (
            posterior.basis.prior.covariance(self.points) / self.units.scale[..., None, None] ** 2
        )
        with self._predicting():
            rounded = self.core.forward(self.holder.inducing_points).covariance_matrix
        error = float(torch.linalg.matrix_norm(rounded - exact).max())
        floor = float(torch.linalg.eigvalsh(exact).min())
        jitter = float(self.holder.jitter_val)
        return 4 * error if jitter + floor < 4 * error else jitter

    def _verify(self, wanted: Posterior) -> None:
        """Ask the model itself, so that a quirk not foreseen here cannot pass in silence."""
        points = self.holder.inducing_points.detach()
        some = points[..., :: 1 + points.shape[-2] // 32, :]
        probe = torch.cat([some, (some + some.roll(1, -2)) / 2], dim=-2)
        units = self.units
        x, scale = units.outward(probe.double()), units.scale[..., None]
        deviation = wanted.variance_at(x).sqrt()
        slack = 0.1 * deviation + 3 * wanted.basis.jitter.sqrt()[..., None]
        try:
            with self._predicting():
                got = self.holder(probe)
                mean_error = got.mean * scale + units.shift[..., None] - wanted.mean_at(x)
                error = mean_error.abs().maximum((got.stddev * scale - deviation).abs())
            if (error <= slack).all():
                return
            problem = f"its predictions would be off by up to {float(error.max()):.3g}"
        except RuntimeError as failure:
            problem = str(failure)
        advice = ["model.double()"] * (points.dtype != torch.float64)
        advice += ["VariationalStrategy"] * (not self.whitened)
        raise UnsupportedModelError(
            f"{'An unwhitened' if not self.whitened else 'A whitened'} strategy with "
            f"{type(self.holder._variational_distribution).__name__} cannot hold this posterior in "
            f"{points.dtype}: {problem}. Use {' or '.join([*advice, 'fewer points'])}."
        )

    @contextmanager
    def _predicting(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.core.modules()]
        self.core.eval()
        self.clear_caches()
        try:
            with torch.no_grad(), settings.skip_posterior_variances(False):
                yield
        finally:
            for module, training in modes:
                module.training = training


def _read(distribution: Any) -> tuple[Tensor, Tensor]:
    """Return the mean and a lower root of the covariance, computed in float64."""
    values = {name: value.detach().double() for name, value in distribution.named_parameters()}
    if type(distribution) is _Natural:
        root = root_of_inverse(-2 * values["natural_mat"])
    elif type(distribution) is _TrilNatural:
        root = solve_lower(values["natural_tril_mat"], eye_like(values["natural_tril_mat"]))
    elif type(distribution) is _Cholesky:
        root = values["chol_variational_covar"].tril()
    elif type(distribution) is _MeanField:
        root = torch.diag_embed(values["_variational_stddev"].abs())
    else:
        root = torch.diag_embed(torch.zeros_like(values["variational_mean"]))
    if "natural_vec" in values:
        return times(root, times(root.mT, values["natural_vec"])), root
    return values["variational_mean"].clone(), root


def _write(distribution: Any, mean: Tensor, root: Tensor) -> None:
    values = {"variational_mean": mean, "chol_variational_covar": root}
    if type(distribution) is not _Cholesky:
        inverse = solve_lower(root, eye_like(root))
        values = {
            "natural_vec": times(inverse.mT, times(inverse, mean)),
            "natural_mat": -0.5 * inverse.mT @ inverse,
            "natural_tril_mat": inverse,
        }
    for name, parameter in distribution.named_parameters():
        parameter.data.copy_(values[name])
