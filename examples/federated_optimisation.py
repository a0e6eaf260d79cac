"""Federated Bayesian optimisation, with BoTorch and Flower.

Four labs look for the best settings of nearly the same process, and none will show its experiments.
Before each step they fuse their stock `SingleTaskGP`s, and each chooses its next experiment with
what all of them know. It needs BoTorch: pip install botorch.

    python examples/federated_optimisation.py --out results
"""

import argparse
from pathlib import Path

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood
from matplotlib.figure import Figure

from torch_spahm import gp
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=8, help="further experiments in each lab")
parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the picture")
options = parser.parse_args()

# 1. The labs. Each one's process is Hartmann's function of six inputs, shifted a little. Each has
#    made 15 experiments at random.

LABS, START = 4, 15
BOUNDS = torch.tensor([[0.0] * 6, [1.0] * 6], dtype=torch.float64)
torch.manual_seed(0)
hartmann = Hartmann(6, negate=True, bounds=[(-1, 2)] * 6)
shifts = 0.1 * torch.rand(LABS, 6, dtype=torch.float64) - 0.05


def experiment(lab, x):
    return x, hartmann(x + shifts[lab])[:, None]


start = [experiment(lab, torch.rand(START, 6, dtype=torch.float64)) for lab in range(LABS)]

# 2. What a lab does in any case: it fits a model, and maximises an acquisition function. If you
#    use `Normalize`, give it the bounds, or it sends each input's least and greatest value.


def fit(x, y):
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def step(lab, model, x, y):
    gain = LogExpectedImprovement(model, best_f=y.max())
    chosen, _ = optimize_acqf(gain, BOUNDS, q=1, num_restarts=3, raw_samples=256)
    return tuple(map(torch.cat, zip((x, y), experiment(lab, chosen), strict=True)))


# 3. The federation: one round through Flower. Under the default policy a lab sends its posterior
#    at one point for three experiments, and none of those points is an experiment.


def fuse(data):
    def train(context, shared):
        return gp.GPClient(fit(*data[context.node_config["partition-id"]]))

    strategy = SPAHMStrategy(aggregator=gp.GPAggregator(), min_available_nodes=LABS)
    return gp.FusedGP.from_arrays(simulate(strategy, client_app(train), LABS).arrays)


# 4. The loop. The fused GP has only a summary of a lab's experiments, so the lab adds them in full.

alone = together = start
for _ in range(options.steps):
    alone = [step(lab, fit(*rows), *rows) for lab, rows in enumerate(alone)]
    shared = fuse(together).to_botorch()
    together = [
        step(lab, shared.condition_on_observations(*rows), *rows)
        for lab, rows in enumerate(together)
    ]

# 5. The regret: how far the best that a lab has found is from the optimum.

figure = Figure(figsize=(5.5, 3.5), layout="constrained")
axes = figure.subplots()
for name, data in {"alone": alone, "fused": together}.items():
    best = torch.stack([y[:, 0].cummax(0).values[START - 1 :] for _, y in data])
    regret = hartmann.optimal_value - best.mean(0)
    print(f"Mean regret, {name}: {regret[-1]:.2f}")
    axes.plot(regret, "o-", label=name)
axes.set(xlabel="Further experiments in each lab", ylabel="Mean regret", ylim=0)
axes.legend()
options.out.mkdir(parents=True, exist_ok=True)
figure.savefig(options.out / "federated_optimisation.png")
