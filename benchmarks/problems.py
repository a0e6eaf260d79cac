"""Matching problems with known answers, for the benchmarks and the tests."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score


@dataclass(frozen=True)
class Problem:
    """Each client's atoms, (L_j, D), and the global atom behind each, (L_j,)."""

    local_atoms: list[np.ndarray]
    truth: list[np.ndarray]

    def score(self, assignments: list[ArrayLike]) -> float:
        """Return the adjusted Rand index of a matching."""
        found = np.concatenate([np.asarray(assignment) for assignment in assignments])
        return adjusted_rand_score(np.concatenate(self.truth), found)


def simulated(
    clients: int,
    atoms: int,
    dimensions: int,
    noise: float,
    popularity: float | None = None,
    *,
    seed: int = 0,
) -> Problem:
    """Draw global atoms from N(2, 50), each held with `popularity`, by default from U(0, 1)."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(2, np.sqrt(50), (atoms, dimensions))
    chances = rng.random(atoms) if popularity is None else popularity
    truth = [rng.permutation(np.flatnonzero(rng.random(atoms) < chances)) for _ in range(clients)]
    return Problem([rng.normal(centres[held], noise) for held in truth], truth)


def class_means(name: str, clients: int, fewest: int, most: int, *, seed: int = 0) -> Problem:
    """Deal a scikit-learn data set's rows to clients, who each send the means of a few classes."""
    rows, classes = getattr(datasets, f"load_{name}")(return_X_y=True)
    rng = np.random.default_rng(seed)
    local_atoms, truth = [], []
    for share in np.array_split(rng.permutation(len(rows)), clients):
        held = rng.permutation(np.unique(classes[share]))[: rng.integers(fewest, most + 1)]
        local_atoms.append(np.stack([rows[share[classes[share] == c]].mean(0) for c in held]))
        truth.append(held)
    return Problem(local_atoms, truth)
