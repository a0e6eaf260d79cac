"""Two real tables with natural sites, and the SVGP of GPyTorch's tutorial to train on them."""

import copy
from dataclasses import dataclass
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import torch
from torch import Tensor

Rows = tuple[Tensor, Tensor]
BATCH = 256


@dataclass(frozen=True)
class Task:
    """Each site's training rows, and test rows from all of them. Inputs are standardised."""

    sites: list[Rows]
    test: Rows
    classify: bool

    @property
    def pooled(self) -> Rows:
        return tuple(map(torch.cat, zip(*self.sites, strict=True)))


def read_task(name: str, folder: Path, seed: int) -> Task:
    """Hold out a random fifth of the housing rows, or third of the patients."""
    table = pd.read_csv(folder / f"{name}.csv.gz")
    if name == "housing":
        site, y = table.pop("ocean_proximity"), table.pop("median_house_value")
        y = (y - y.mean()) / y.std()
    else:
        site, y = table.pop("site"), table.pop("num") > 0
        table["chol"] = table["chol"].replace(0, np.nan)
    is_test = np.random.default_rng(seed).random(len(y)) < (0.2 if name == "housing" else 1 / 3)
    x = ((table - table[~is_test].mean()) / table[~is_test].std()).fillna(0)

    def rows(chosen: np.ndarray) -> Rows:
        return torch.tensor(x[chosen].to_numpy()), torch.tensor(y[chosen].to_numpy(float))

    sites = [rows((site == each).to_numpy() & ~is_test) for each in site.unique()]
    return Task(sites, rows(is_test), name == "heart")


class SVGP(gpytorch.models.ApproximateGP):
    """The tutorial's model, with a lengthscale for each feature in regression."""

    def __init__(self, points: Tensor, classify: bool) -> None:
        q = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points.clone(), q))
        self.mean = gpytorch.means.ConstantMean()
        rbf = gpytorch.kernels.RBFKernel(ard_num_dims=None if classify else points.shape[1])
        rbf.lengthscale = points.shape[1] ** 0.5
        self.kernel = gpytorch.kernels.ScaleKernel(rbf)
        kinds = gpytorch.likelihoods
        self.likelihood = kinds.BernoulliLikelihood() if classify else kinds.GaussianLikelihood()
        self.double()

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def start(x: Tensor, size: int, classify: bool) -> SVGP:
    return SVGP(x[torch.randperm(len(x))[:size]], classify)


def train(model: SVGP, rows: Rows, steps: int, rate: float, num_data: int | None = None) -> SVGP:
    """Take Adam steps on minibatches, at a rate that falls to zero."""
    x, y = rows
    bound = gpytorch.mlls.VariationalELBO(model.likelihood, model.train(), num_data or len(x))
    optimiser = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        batch = torch.randperm(len(x))[:BATCH]
        optimiser.zero_grad()
        (-bound(model(x[batch]), y[batch])).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def fedavg_round(model: SVGP, sites: list[Rows], steps: int, rate: float) -> SVGP:
    """Train a copy at each site, with the KL term weighted for all rows, and average by rows."""
    total = sum(len(y) for _, y in sites)
    copies = [train(copy.deepcopy(model), rows, steps, rate, total) for rows in sites]
    averaged = copy.deepcopy(copies[0])
    with torch.no_grad():
        for mean, *own in zip(
            averaged.parameters(), *(c.parameters() for c in copies), strict=True
        ):
            mean.copy_(sum(p * len(y) / total for p, (_, y) in zip(own, sites, strict=True)))
    return averaged.train().eval()


@torch.no_grad()
def scores(
    latent: gpytorch.distributions.MultivariateNormal, noise: Tensor | None, y: Tensor
) -> dict:
    """Return the RMSE, of a classifier's probabilities, and the mean negative log likelihood."""
    if noise is None:
        predicted = gpytorch.likelihoods.BernoulliLikelihood()(latent)
    else:
        predicted = torch.distributions.Normal(latent.mean, (latent.variance + noise).sqrt())
    error = (predicted.mean - y).square().mean().sqrt()
    return {"rmse": error.item(), "log loss": -predicted.log_prob(y).mean().item()}
