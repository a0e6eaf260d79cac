"""A fused model as BoTorch's acquisition functions want it."""

from typing import Any

import torch
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.gp._maths.process import Observed, Process, by_task, distribution_at
from torch_spahm.gp._result.predictor import Layered, Predictor
from torch_spahm.gp._rows import as_batch, as_numbers


class FusedModel(Model, FantasizeMixin):
    """`process` is the latent function of `fused`, given a `batch` of any further evaluations."""

    likelihood = None  # `fantasize` looks at it

    def __init__(self, fused: Predictor, process: Process, batch: tuple[int, ...] = ()) -> None:
        super().__init__()
        self._fused, self._process, self._batch = fused, process, torch.Size(batch)
        self._tasks = fused._prior.tasks

    @property
    def num_outputs(self) -> int:
        return self._tasks[0] if self._tasks else 1

    @property
    def batch_shape(self) -> torch.Size:
        return self._batch

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """Predict at `X`, (..., q, D). A tensor of noise variances is (..., q, outputs)."""
        x = self._inputs(X)
        found = distribution_at(self._process, x, self._tasks)
        mean, covariance = found.mean, found.lazy_covariance_matrix
        if observation_noise is not False:
            noise = self._noise(x, None if observation_noise is True else observation_noise)
            covariance = covariance.add_diagonal(noise.to(mean).expand_as(mean))
        if output_indices is not None and self._tasks:
            mean, covariance = mean[..., output_indices, :], covariance[..., output_indices, :, :]
        posterior = GPyTorchPosterior(by_task(MultivariateNormal(mean, covariance), self._tasks))
        return posterior if posterior_transform is None else posterior_transform(posterior, X=X)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None
    ) -> "FusedModel":
        """Return a model that also knows `Y`, (..., n, outputs), at `X`, (..., n, D).

        `noise` has the shape of `Y`. By default it is the fused noise.
        """
        x, y = self._inputs(X).double(), as_numbers(Y, "Y")
        if y.shape[-2:] != (wanted := (x.shape[-2], self.num_outputs)):
            raise InputError(f"Y: expected a shape that ends in {wanted}, got {tuple(y.shape)}.")
        variances = self._noise(x, noise)
        variances = variances.expand(*variances.shape[:-1], x.shape[-2])
        process = Observed(self._process, x, self._by_task(y), variances)
        batch = torch.broadcast_shapes(self._batch, X.shape[:-2], y.shape[:-2])
        return FusedModel(self._fused, process, batch)

    def _inputs(self, given: Tensor) -> Tensor:
        x = as_batch(given, self._fused._prior.width, self._fused.feature_names)
        return x.unsqueeze(-3) if self._tasks else x

    def _by_task(self, values: Tensor) -> Tensor:
        return values.mT if self._tasks else values[..., 0]

    def _noise(self, x: Tensor, given: Tensor | None) -> Tensor:
        if given is None:
            return Layered(self._fused, False).noise_at(x.double())
        return self._by_task(torch.atleast_2d(given).double())
