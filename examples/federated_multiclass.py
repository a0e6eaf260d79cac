"""A multiclass GP over several Flower rounds: five clients each hold mostly two kinds of digit.

The data are scikit-learn's copy of UCI's handwritten digits (Alpaydin and Kaynak 1998).

Run: python federated_multiclass.py --out DIR
"""

import argparse
from functools import cache
from pathlib import Path

import gpytorch
import matplotlib.pyplot as plt
import torch
from flwr.app import MetricRecord
from flwr.serverapp import ServerApp
from gpytorch import kernels, variational
from sklearn.datasets import load_digits

from torch_spahm import gp
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("."), help="folder for the picture")
parser.add_argument("--rounds", type=int, default=8, help="rounds of refinement")
arguments = parser.parse_args()
torch.manual_seed(0)
CLASSES, CLIENTS = 10, 5

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels / 16
is_test = torch.rand(len(labels)) < 0.3
owner = torch.where(torch.rand(len(labels)) < 0.9, labels // 2, torch.randint_like(labels, CLIENTS))
likelihood = gpytorch.likelihoods.SoftmaxLikelihood(num_classes=CLASSES, mixing_weights=False)


class Classifier(gpytorch.models.ApproximateGP):
    """One latent function for each class, all with the same points and kernel."""

    def __init__(self, points):
        q = variational.CholeskyVariationalDistribution(len(points), torch.Size([CLASSES]))
        each = variational.VariationalStrategy(self, points, q)
        super().__init__(variational.IndependentMultitaskVariationalStrategy(each, CLASSES))
        self.mean = gpytorch.means.ZeroMean()
        self.kernel = kernels.ScaleKernel(kernels.RBFKernel())
        self.kernel.base_kernel.lengthscale = 3.0
        self.double()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


@cache
def local_model(j):
    x, y = pixels[~is_test & (owner == j)], labels[~is_test & (owner == j)]
    # Inducing points are sent to the server, so start each at an average of several rows.
    model = Classifier(x[torch.randint(len(x), (8, 5))].mean(1))
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(x))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(60):
        optimiser.zero_grad()
        (-bound(model(x), y)).backward()
        optimiser.step()
    return model.eval(), x, y


def train(context, shared):
    # The model is trained once. In later rounds the client reads its rows under the fused GP.
    return gp.GPClient(*local_model(context.node_config["partition-id"]), likelihood=likelihood)


def accuracy(latent):
    return (latent.mean.argmax(1) == labels[is_test]).double().mean().item()


accuracies = {}


def evaluate(server_round, arrays):
    if server_round == 0:
        return None
    accuracies[server_round] = accuracy(gp.FusedGP.from_arrays(arrays).predict(pixels[is_test]))
    print(f"Round {server_round}: {accuracies[server_round]:.1%} right")
    return MetricRecord({"accuracy": accuracies[server_round]})


alone = max(accuracy(local_model(j)[0](pixels[is_test])) for j in range(CLIENTS))
print(f"The best client alone: {alone:.1%} right")
aggregator = gp.GPAggregator("refine", refinement_rounds=arguments.rounds)
strategy = SPAHMStrategy(fraction_evaluate=0, min_available_nodes=CLIENTS, aggregator=aggregator)
server = ServerApp()


@server.main()
def main(grid, context):
    strategy.start(grid, num_rounds=aggregator.num_rounds, evaluate_fn=evaluate)


simulate(server, client_app(train), CLIENTS)

figure, axes = plt.subplots(figsize=(5, 3), layout="constrained")
axes.plot(accuracies.keys(), accuracies.values(), marker="o", label="Fused")
axes.axhline(alone, color="grey", linestyle="--", label="The best client alone")
axes.set(xlabel="Round (the first is the match)", ylabel="Share of test digits right")
axes.legend()
arguments.out.mkdir(parents=True, exist_ok=True)
figure.savefig(arguments.out / "federated_multiclass.png", dpi=100)
