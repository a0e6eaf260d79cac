"""The error against ε, of the private GP and of a private linear model at the same budget.

    python benchmarks/privacy.py --data FOLDER

Both are the library's one noised sum. The linear model differs only in its kernel.
"""

import argparse
from pathlib import Path

import gpytorch
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from rich.progress import track

from torch_spahm import gp
from torch_spahm.datasets import read_gsod
from torch_spahm.experiments.noaa._private import public_bounds, seasonal
from torch_spahm.experiments.noaa._task import make_task, split_task

EPSILONS = (0.1, 0.3, 1, 3, 10)
# What is known of Californian block groups in 1990 without reading these.
HOUSING = {
    "longitude": (-125, -114),
    "latitude": (32, 42),
    "housing_median_age": (0, 60),
    "median_income": (0, 15),
    "total_rooms": (0, 10_000),
    "population": (0, 5000),
    "households": (0, 2000),
}


def noaa(folder):
    task = make_task(read_gsod([folder / "gsod/us_daily_2022_2023.csv.gz"]), lag=True)
    split = split_task(task, 2000, 10_000, 0)
    sites, test = [seasonal(rows, True) for rows in split.train], seasonal(split.test_usa, True)
    control = "Repeating yesterday", float(test[1].square().mean().sqrt())
    return sites, test, *public_bounds(True), control


def housing(folder):
    table = pd.read_csv(folder / "sites/housing.csv.gz").sample(frac=1, random_state=0)
    test, train = table[: len(table) // 5], table[len(table) // 5 :]

    def rows(part):
        return torch.tensor(part[[*HOUSING]].to_numpy()), torch.tensor(
            part["median_house_value"].to_numpy() / 1e3
        )

    sites, (x, y) = [rows(part) for _, part in train.groupby("ocean_proximity")], rows(test)
    bounds = torch.tensor([*HOUSING.values()], dtype=torch.float64).T
    return sites, (x, y), bounds, (0, 500), ("The mean", float(y.std()))


def linear(sites, test, bounds, targets, epsilon):
    """Fit on inputs scaled to [-1, 1], with an intercept, and return the predictions."""
    width, (low, high) = bounds.shape[1], bounds
    like = gp.SparseGP(torch.eye(width + 1, width))
    like.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.PolynomialKernel(1)).double()
    like.mean_module.constant = sum(targets) / 2
    scaled = [(2 * (x - low) / (high - low) - 1, y) for x, y in (*sites, test)]
    box = -np.ones(width), np.ones(width)
    return gp.fuse_private(scaled[:-1], box, targets, epsilon, like=like).predict(scaled[-1][0])


def curved(sites, test, bounds, targets, epsilon):
    return gp.fuse_private(sites, tuple(bounds), targets, epsilon).predict(test[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("results/privacy.png"))
    options = parser.parse_args()
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    tasks = {"NOAA, RMSE in °F": noaa, "Housing, RMSE in $1,000": housing}
    for axes, (title, read) in zip(panels, tasks.items(), strict=True):
        sites, test, bounds, targets, (control, level) = read(options.data)
        for name, fit in {"Private GP": curved, "Private linear model": linear}.items():
            runs = track([e for e in EPSILONS for _ in range(options.repeats)], name)
            errors = [fit(sites, test, bounds, targets, e).mean - test[1] for e in runs]
            rmse = torch.stack(errors).square().mean(1).sqrt().view(len(EPSILONS), -1).mean(1)
            print(f"{title}, {name}: {rmse.numpy().round(2)}; {control}: {level:.2f}")
            axes.plot(EPSILONS, rmse, "o-", label=name)
        axes.axhline(level, color="grey", linestyle=":", label=control)
        axes.set(xscale="log", xlabel="ε, with δ = 10⁻⁶", title=title)
        axes.set_xticks(EPSILONS, map(str, EPSILONS))
        axes.legend(frameon=False)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
