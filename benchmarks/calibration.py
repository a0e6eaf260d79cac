"""Whether a match that `fusion.confidence` puts at 80% is right 80% of the time.

python -m benchmarks.calibration
"""

from itertools import pairwise

import numpy as np
import torch

from benchmarks.problems import Problem, simulated
from torch_spahm import fuse

SHAPES = [(100, 50, 8, 3), (20, 50, 50, 10)]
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


def main() -> None:
    print("| Shape | Confidence | Atoms | Mean confidence | Right |")
    print("|---|---|--:|--:|--:|")
    for shape in SHAPES:
        draws = [stated_and_right(simulated(*shape, seed=seed)) for seed in range(10)]
        stated, right = map(np.concatenate, zip(*draws, strict=True))
        for low, high in pairwise(EDGES):
            chosen = (low < stated) & (stated <= high)
            print(
                f"| {shape} | {low} to {high} | {chosen.sum():,} | {stated[chosen].mean():.3f} "
                f"| {right[chosen].mean():.3f} |"
            )


if __name__ == "__main__":
    main()
