"""Fuse your own GPyTorch models and swap the result back in, with no Flower.

Three clients each see a third of a made-up curve. Run: python swap_inducing_points.py --out DIR
"""

import argparse
from pathlib import Path

import gpytorch
import matplotlib.pyplot as plt
import torch

from torch_spahm import gp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("."), help="folder for the picture")
out = parser.parse_args().out
torch.manual_seed(0)


# An ordinary GPyTorch model. It needs no base class of ours, and its attributes can have any name.
class Model(gpytorch.models.ExactGP):
    def __init__(self, x, y, points):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        base = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        self.kernel = gpytorch.kernels.InducingPointKernel(base, points, self.likelihood)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def curve(x):
    return torch.sin(2 * x) + 0.3 * x


def train(low, high):
    x = low + (high - low) * torch.rand(80, dtype=torch.float64)
    y = curve(x) + 0.15 * torch.randn_like(x)
    # Inducing points are sent to the server, so start them on a grid and not at training rows.
    model = Model(x, y, torch.linspace(low, high, 5)).double()
    bound = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(60):
        optimiser.zero_grad()
        (-bound(model(x), y)).backward()
        optimiser.step()
    return model.eval()


@torch.no_grad()
def draw(axes, model, title):
    x = torch.linspace(0, 9, 200, dtype=torch.float64)
    prediction = model(x)
    error = float((prediction.mean - curve(x)).square().mean().sqrt())
    axes.fill_between(x, *prediction.confidence_region(), alpha=0.2)
    axes.plot(x, prediction.mean, label="prediction")
    axes.plot(x, curve(x), "k:", label="truth")
    axes.plot(gp.get_inducing_points(model), gp.get_inducing_values(model), "o", label="points")
    axes.set(title=f"{title}\nRMSE {error:.2f}", xlabel="x")
    print(f"{title}: RMSE {error:.2f}")
    return error


models = [train(0, 3), train(3, 6), train(6, 9)]
mine = models[0]
figure, panels = plt.subplots(1, 3, figsize=(11, 3.2), sharey=True, layout="constrained")
error_before = draw(panels[0], mine, "The first client alone")

# Fusing reads each model's posterior and changes none of them.
fused = gp.fuse_models(models)

# `set_inducing_points` swaps the locations only. The model keeps what it knew, and learns nothing.
gp.set_inducing_points(mine, fused.inducing_points)
draw(panels[1], mine, "With the fused locations")

# `apply_to` hands over the posterior too. To train further after either, make a new optimiser.
fused.apply_to(mine)
error_after = draw(panels[2], mine, "With the fused posterior")

# The model has changed size, so its state dict loads into a fresh one through a helper.
fresh = Model(*mine.train_inputs, mine.train_targets, torch.zeros(5)).double()
gp.load_state_dict(fresh, mine.state_dict())

panels[0].legend(loc="upper left")
out.mkdir(parents=True, exist_ok=True)
figure.savefig(out / "swap_inducing_points.png", dpi=80)
