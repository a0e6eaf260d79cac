"""What every fused model does with its mean, its covariance and its noise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from torch_spahm.gp._maths.fine_layer import FineLayer
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._maths.process import by_task, distribution_at, in_batches
from torch_spahm.gp._rows import as_batch


class Predictor:
    """Turns a mean, a covariance and a noise level into GPyTorch's and BoTorch's predictions.

    A subclass gives those at rows (N, D) in float64, as (*tasks, N) or (*tasks, N, N).
    """

    _prior: Prior
    _fine: FineLayer | None = None
    feature_names: list[str] | None = None

    def predict(self, x: Any, *, observation_noise: bool = False) -> MultivariateNormal:
        """Return the posterior over the latent function, on x's device and differentiable in x.

        Args:
            x: (N, D), or a batch (..., N, D) for as many joint posteriors. A data frame's columns
                are picked by name, if the models were trained on named columns.
            observation_noise: Add the Gaussian likelihood's noise, to predict targets. If each
                row's was known, that is their mean, as in BoTorch.

        Returns:
            A distribution whose mean is (..., N), or (..., N, T) for T tasks. Without a batch, the
            mean and the variance take memory linear in N.
        """
        inputs, tasks = as_batch(x, self._prior.width, self.feature_names), self._prior.tasks
        if observation_noise:  # so that a model without one says so now
            self._noise_at(inputs.flatten(0, -2)[:1].to(self._prior.units.scale))
        inputs = inputs.unsqueeze(-3) if tasks and inputs.ndim > 2 else inputs
        return by_task(distribution_at(Layered(self, observation_noise), inputs, tasks), tasks)

    def to_botorch(self) -> Any:
        """Return this posterior as a BoTorch `Model`, in the units of the inputs and targets.

        It has `posterior`, `condition_on_observations` and `fantasize`, and so works in analytic,
        Monte Carlo and knowledge-gradient acquisition functions. BoTorch must be installed.
        """
        from torch_spahm.gp._result.for_botorch import FusedModel

        return FusedModel(self, Layered(self, False))

    @property
    def fine_points(self) -> Tensor:
        """(F, D) the points of the fine layer, in float64. F is 0 if there is none."""
        nothing = self._prior.units.offset.new_zeros(0, self._prior.width)
        return nothing if self._fine is None else self._fine.atoms.clone()

    def _mean_at(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _variance_at(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _covariance_at(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _noise_at(self, x: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Layered:
    """A model with its fine layer, and with its noise or without, as a `Process`.

    Near its points the layer corrects the shared model's error too, so only a part of that
    variance is left. It also explains its share of what the shared model calls noise.
    """

    model: Predictor
    is_noisy: bool

    def mean_at(self, x: Tensor) -> Tensor:
        return self._batched(self._mean, x)

    def variance_at(self, x: Tensor) -> Tensor:
        return self._batched(self._variance, x)

    def covariance_at(self, x: Tensor) -> Tensor:
        if x.shape[-2] == 1:
            return self.variance_at(x)[..., None]
        return self._batched(self._covariance, x, is_joint=True)

    def noise_at(self, x: Tensor) -> Tensor:
        """Return what `is_noisy` adds to the variance."""
        layer = self.model._fine
        return self._batched(self.model._noise_at, x) * (1 - float(layer.share) if layer else 1)

    def _batched(self, at: Callable[[Tensor], Tensor], x: Tensor, is_joint: bool = False) -> Tensor:
        prior = self.model._prior
        return in_batches(at, x.to(prior.units.scale), len(prior.tasks), is_joint).to(x.device)

    def _mean(self, x: Tensor) -> Tensor:
        mean, layer = self.model._mean_at(x), self.model._fine
        return mean + layer.mean(layer.condition(x)) if layer else mean

    def _variance(self, x: Tensor) -> Tensor:
        variance = self.model._variance_at(x)
        if layer := self.model._fine:
            left = layer.condition(x).variance / layer.share
            own = layer.share * left + layer.blurred(left)
            variance = left * variance + self.model._noise_at(x) * own
        return variance + self.noise_at(x) if self.is_noisy else variance

    def _covariance(self, x: Tensor) -> Tensor:
        covariance = self.model._covariance_at(x)
        if layer := self.model._fine:
            left, noise = layer.condition(x).variance / layer.share, self.model._noise_at(x)
            own = layer.covariance(x) + torch.diag_embed(layer.blurred(left))
            covariance = left.outer(left).sqrt() * covariance + noise.outer(noise).sqrt() * own
        return covariance + torch.diag_embed(self.noise_at(x)) if self.is_noisy else covariance
