"""Five labs optimise nearly the same function: alone, fused under the default policy, and pooled.

    python benchmarks/optimisation.py [--seeds 10] [--functions hartmann,ackley] [--plot FILE]

Each lab's function is the common one, shifted by up to 0.05 along each input. A lab starts from 15
random evaluations and makes 10 more, by expected improvement. Regret is the gap from the best value
that a lab has found to the optimum, averaged over the labs.
"""

import argparse
import time
import warnings

import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll_scipy
from botorch.models import SingleTaskGP
from botorch.test_functions import Ackley, Hartmann, Levy, StyblinskiTang
from gpytorch.mlls import ExactMarginalLogLikelihood

from torch_spahm import gp

LABS, START, STEPS, SHIFT = 5, 15, 10, 0.05
FUNCTIONS = {  # each with its inputs' range
    "hartmann": (Hartmann(6, negate=True, bounds=[(-1, 2)] * 6), 0, 1),
    "levy": (Levy(4, negate=True, bounds=[(-12, 12)] * 4), -10, 10),
    "styblinski-tang": (StyblinskiTang(4, negate=True, bounds=[(-6, 6)] * 4), -5, 5),
    "ackley": (Ackley(4, negate=True), -5, 10),
}


def fit(x, y, last=None):
    """A stock SingleTaskGP, a few steps on from the last one's hyperparameters."""
    model = SingleTaskGP(x, y)
    if last is not None:
        torch.nn.Module.load_state_dict(model, dict(last.named_parameters()), strict=False)
    bound = ExactMarginalLogLikelihood(model.likelihood, model)
    fit_gpytorch_mll_scipy(bound, options={"maxiter": 30 if last is None else 2})
    return model.eval()


@torch.no_grad()
def propose(model, best, width):
    """Search in batches that close in on the best so far, which costs less than optimize_acqf."""
    gain, x = LogExpectedImprovement(model, best), torch.rand(512, 1, width)
    for spread in (0.1, 0.03):
        top = x[gain(x).topk(4).indices].repeat(32, 1, 1)
        x = (top + spread * torch.randn_like(top)).clamp(0, 1)
    return x[gain(x).argmax()]


def alone(data, last):
    models = [fit(*rows, old) for rows, old in zip(data, last, strict=True)]
    return models, models


def fused(data, last):
    models, _ = alone(data, last)
    result = gp.run_rounds(gp.GPAggregator(), [*map(gp.GPClient, models)])
    shared = gp.FusedGP.from_arrays(result).to_botorch()
    return models, [shared.condition_on_observations(*rows) for rows in data]


def pooled(data, last):
    models = [fit(*map(torch.cat, zip(*data, strict=True)), last[0])] * LABS
    return models, models


def regrets(name, method, seed):
    """Return the labs' mean regret at the start and after each step."""
    torch.manual_seed(seed)
    function, low, high = FUNCTIONS[name]
    shifts = SHIFT * (2 * torch.rand(LABS, function.dim) - 1)

    def measure(lab, x):
        return x, function(low + (high - low) * (x + shifts[lab]))[:, None]

    data, models = [measure(j, torch.rand(START, function.dim)) for j in range(LABS)], [None] * LABS
    for _ in range(STEPS):
        models, guides = method(data, models)
        for lab, (x, y) in enumerate(data):
            new_x, new_y = measure(lab, propose(guides[lab], y.max(), function.dim))
            data[lab] = torch.cat([x, new_x]), torch.cat([y, new_y])
    best = torch.stack([y[:, 0].cummax(0).values[START - 1 :] for _, y in data])
    return function.optimal_value - best.mean(0).numpy()


def plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * len(curves), 3.1), layout="constrained")
    for axes, (name, found) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        for method, runs in found.items():
            mean, error = runs.mean(0), runs.std(0) / len(runs) ** 0.5
            axes.plot(mean, label=method)
            axes.fill_between(range(STEPS + 1), mean - error, mean + error, alpha=0.2)
        title = f"Shifted {name.title()}-{FUNCTIONS[name][0].dim}"
        axes.set(title=title, xlabel="Further evaluations a lab", ylabel="Mean regret", ylim=0)
        axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--functions", default=",".join(FUNCTIONS))
    parser.add_argument("--plot")
    options = parser.parse_args()
    curves = {}
    for name in options.functions.split(","):
        curves[name] = found = {}
        for method in (alone, fused, pooled):
            runs = np.array([regrets(name, method, seed) for seed in range(options.seeds)])
            found[method.__name__], last = runs, runs[:, -1]
            print(
                f"{name:16}{method.__name__:7} regret {last.mean():.2f} ± "
                f"{last.std() / len(last) ** 0.5:.2f}, "
                f"{last.mean() / found['alone'][:, -1].mean():.2f} of a lab's alone",
                flush=True,
            )
    print(f"{time.process_time():.0f} s of CPU time")
    if options.plot:
        plot(curves, options.plot)


torch.set_default_dtype(torch.float64)
warnings.filterwarnings("ignore", module="botorch")
if __name__ == "__main__":
    main()
