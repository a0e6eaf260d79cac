"""A small sparse GP classifier, and its class probabilities."""

import gpytorch
import numpy as np
import torch
from gpytorch import variational
from gpytorch.distributions import MultivariateNormal
from torch import Tensor
from torch.distributions import Normal

from torch_spahm.gp._learners.regression import _starting_points

_BATCH, _RATE = 256, 0.1
_CHUNK = 1024
_DRAWS = 256


class Classifier(gpytorch.models.ApproximateGP):
    """One latent function for two classes, or else one a class. They share points and a kernel."""

    def __init__(self, points: Tensor, num_classes: int) -> None:
        batch = torch.Size([num_classes] * (num_classes > 2))
        q = variational.TrilNaturalVariationalDistribution(len(points), batch_shape=batch)
        strategy = variational.VariationalStrategy(self, points, q)
        if batch:
            strategy = variational.IndependentMultitaskVariationalStrategy(strategy, num_classes)
        super().__init__(strategy)
        self.mean_module = gpytorch.means.ConstantMean(batch_shape=batch)
        kernel = gpytorch.kernels.RBFKernel(ard_num_dims=points.shape[1])
        self.covar_module = gpytorch.kernels.ScaleKernel(kernel)
        self.likelihood = (
            gpytorch.likelihoods.SoftmaxLikelihood(num_classes=num_classes, mixing_weights=False)
            if batch
            else gpytorch.likelihoods.BernoulliLikelihood()
        )
        self.double()
        kernel.lengthscale = (2 * points.shape[1]) ** 0.5  # the distance of two standardised rows

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def predict(self, x: np.ndarray) -> Normal:
        """Return each row's latent values, (N,) or (N, C), with a `FusedGP`'s mean and variance."""
        with torch.no_grad():
            chunks = (self(rows) for rows in torch.tensor(x).split(_CHUNK))
            means, spreads = zip(*((f.mean, f.stddev) for f in chunks), strict=True)
        return Normal(torch.cat(means), torch.cat(spreads))


def fit_classifier(
    x: np.ndarray, y: np.ndarray, num_classes: int, num_inducing: int, steps: int, seed: int
) -> Classifier:
    """Train on minibatches, by natural gradients for q and by Adam for the points and kernel."""
    random = np.random.default_rng(seed)
    points = _starting_points(
        x[random.permutation(len(x))[: 20 * num_inducing]], num_inducing, random
    )
    inputs, targets = torch.tensor(x), torch.tensor(y)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        model = Classifier(torch.from_numpy(points), num_classes)
        bound = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(x))
        natural = gpytorch.optim.NGD(model.variational_parameters(), len(x))
        optimizers = natural, torch.optim.Adam(model.hyperparameters())
        for step in range(steps):
            rows = random.choice(len(x), min(len(x), _BATCH), replace=False)
            model.zero_grad()
            (-bound(model(inputs[rows]), targets[rows])).backward()
            for optimizer in optimizers:  # the rate falls to 0, which averages the batches' noise
                optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - step / steps))
                optimizer.step()
    return model.eval()


def probabilities(mean: Tensor, variance: Tensor) -> Tensor:
    """Average the likelihood over latent values, (N,) or (N, C), into (N, C)."""
    if mean.ndim == 1:
        return torch.special.ndtr(torch.stack([-mean, mean], 1) / (1 + variance[:, None]).sqrt())
    # The same draws for every row, so that a row's answer does not depend on its place.
    uniform = torch.quasirandom.SobolEngine(mean.shape[1], True, seed=0).draw(_DRAWS).to(mean)
    spread = variance.sqrt()
    total = sum((mean + spread * draw).softmax(1) for draw in torch.special.ndtri(uniform))
    return torch.as_tensor(total) / _DRAWS
