"""Whether a match that `fusion.confidence` puts at 80% is right 80% of the time.

python -m benchmarks.calibration [--fit]
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from benchmarks.problems import Problem, class_means, simulated
from torch_spahm import fuse
from torch_spahm.search import confidence

FITTED_ON = [(100, 50, 8, 3), (20, 50, 50, 10), (10, 100, 8, 2.5)]
CHECKED_ON = {
    "(40, 80, 16, 5)": partial(simulated, 40, 80, 16, 5),
    "(30, 40, 4, 1.5)": partial(simulated, 30, 40, 4, 1.5),
    "Digits, 30 clients": partial(class_means, "digits", 30, 3, 6),
}
EDGES = [0, 0.6, 0.8, 0.95, 0.99, 1]


def stated_and_right(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Return each local atom's confidence, and whether its match is right: both (N,).

    It is right if no true atom is commoner than its own among the rest of its block, or if it is
    alone and has no copy.
    """
    fusion = fuse(problem.local_atoms)
    found, truth = torch.cat(fusion.assignments).numpy(), np.concatenate(problem.truth)
    table = np.zeros((found.max() + 1, truth.max() + 1))
    np.add.at(table, (found, truth), 1)
    others = table[found] - np.eye(table.shape[1])[truth]
    commonest = others[np.arange(len(truth)), truth] == others.max(1)
    right = np.where(others.any(1), commonest, np.bincount(truth)[truth] == 1)
    return torch.cat(fusion.confidence).numpy(), right


def over_draws(draw: Callable[..., Problem], count: int = 10) -> tuple[np.ndarray, np.ndarray]:
    stated, right = zip(*(stated_and_right(draw(seed=seed)) for seed in range(count)), strict=True)
    return np.concatenate(stated), np.concatenate(right)


def fit() -> None:
    """Print the slope and the shift that each shape alone asks for. The library has their means."""
    for shape in FITTED_ON:
        stated, right = over_draws(partial(simulated, *shape))
        doubtful = (stated > 0) & (stated < 0.999)
        log_odds = (logit(stated[doubtful]) - confidence.SHIFT) / confidence.SLOPE
        model = LogisticRegression(C=np.inf).fit(log_odds[:, None], right[doubtful])
        print(f"{shape}: slope {model.coef_.item():.2f}, shift {model.intercept_.item():.2f}")


def check() -> None:
    print("| Problem | Confidence | Atoms | Mean confidence | Right |")
    print("|---|---|--:|--:|--:|")
    for name, draw in CHECKED_ON.items():
        stated, right = over_draws(draw, 20)
        for low, high in pairwise(EDGES):
            if (chosen := (low < stated) & (stated <= high)).any():
                print(
                    f"| {name} | {low} to {high} | {chosen.sum():,} | {stated[chosen].mean():.3f} "
                    f"| {right[chosen].mean():.3f} |"
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="fit the two constants instead")
    fit() if parser.parse_args().fit else check()
