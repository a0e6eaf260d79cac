"""A federated GP classifier: three clients each see one strip of a made-up two-moons data set.

Run: python federated_classifier.py --out DIR
"""

import argparse
from pathlib import Path

import gpytorch
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import make_moons

from torch_spahm import gp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("."), help="folder for the picture")
out = parser.parse_args().out
torch.manual_seed(0)
likelihood = gpytorch.likelihoods.BernoulliLikelihood()


class Classifier(gpytorch.models.ApproximateGP):
    def __init__(self, points):
        q = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, q))
        self.mean = gpytorch.means.ZeroMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def moons(seed):
    return (torch.tensor(part).float() for part in make_moons(600, noise=0.15, random_state=seed))


def train(x, y):
    # Inducing points are sent to the server, so start them at random and not at training rows.
    model = Classifier(x.mean(0) + x.std(0) * torch.randn(10, 2))
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(x))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(120):
        optimiser.zero_grad()
        (-bound(model(x), y)).backward()
        optimiser.step()
    return model.eval()


@torch.no_grad()
def draw(axes, predict, rows, title):
    grid = torch.meshgrid(
        torch.linspace(-1.6, 2.6, 40), torch.linspace(-1.1, 1.6, 30), indexing="xy"
    )
    probability = likelihood(predict(torch.stack(grid, dim=-1).reshape(-1, 2))).mean
    error = float((likelihood(predict(test_x)).mean.round() != test_y).float().mean())
    axes.contourf(*grid, probability.view(30, 40), torch.linspace(0, 1, 11), cmap="RdBu", alpha=0.6)
    axes.scatter(*x[rows].T, c=y[rows], cmap="RdBu", s=5)
    axes.set(title=f"{title}: {error:.1%} wrong", xticks=[], yticks=[])
    print(f"{title}: {error:.1%} of test rows wrong")
    return error


(x, y), (test_x, test_y) = moons(0), moons(1)
strips = x[:, 0].argsort().chunk(3)
models = [train(x[rows], y[rows]) for rows in strips]

# Dividing each posterior by its prior leaves a Gaussian summary of that client's labels, whatever
# the likelihood. So a classifier fuses in one round, just as a regression does.
fused = gp.fuse_models(models)

figure, panels = plt.subplots(1, 4, figsize=(12, 2.6), layout="constrained")
error_before = min(draw(panels[j], models[j], strips[j], f"Client {j}") for j in range(3))

# `fused.predict` gives the latent function. Here a client's own model takes it over instead.
fused.apply_to(models[0])
error_after = draw(panels[3], models[0], slice(None), "Fused")

out.mkdir(parents=True, exist_ok=True)
figure.savefig(out / "federated_classifier.png", dpi=80)
