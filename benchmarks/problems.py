"""Matching problems with known answers, for the benchmarks and the tests."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn import datasets
from sklearn.cluster import KMeans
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
    """Deal a data set's rows to clients, who each send the means of a few classes."""
    rows, classes = _labelled_rows(name)
    rng = np.random.default_rng(seed)
    local_atoms, truth = [], []
    for share in np.array_split(rng.permutation(len(rows)), clients):
        held = rng.permutation(np.unique(classes[share]))[: rng.integers(fewest, most + 1)]
        local_atoms.append(np.stack([rows[share[classes[share] == c]].mean(0) for c in held]))
        truth.append(held)
    return Problem(local_atoms, truth)


def real_atoms(name: str) -> list[np.ndarray]:
    """Read what real models sent: `atoms`, (N, D), and `sizes`, (J,), in the data folder."""
    file = np.load(data_folder() / "atoms" / f"{name}.npz")
    return np.split(file["atoms"].astype(float), file["sizes"].cumsum()[:-1])


def standardised(local_atoms: list[np.ndarray]) -> list[np.ndarray]:
    everyone = np.concatenate(local_atoms)
    scale = np.where(everyone.std(0) > 0, everyone.std(0), 1)
    return [(atoms - everyone.mean(0)) / scale for atoms in local_atoms]


def with_tensors() -> AbstractContextManager:
    """Within this, `fuse` takes the path for a device on CPU tensors too."""
    return patch("torch_spahm.search.arrays._COMPILED_FOR", ())


def kmeans_centres(clients: int = 25, clusters: int = 40) -> list[np.ndarray]:
    """Let each client cluster 1,000 MNIST images of its own, shrunk to 7 × 7 pixels."""
    images = np.load(data_folder() / "mnist.npz")["x_train"].reshape(-1, 7, 4, 7, 4)
    shares = (
        np.random.default_rng(0).permutation(len(images))[: 1000 * clients].reshape(clients, -1)
    )
    rows = images[shares].mean((3, 5)).reshape(clients, -1, 49) / 255
    return [
        KMeans(clusters, n_init=1, random_state=client).fit(own).cluster_centers_
        for client, own in enumerate(rows)
    ]


def data_folder() -> Path:
    if "TORCH_SPAHM_DATA" not in os.environ:
        raise SystemExit("Set TORCH_SPAHM_DATA to the folder that holds the real data.")
    return Path(os.environ["TORCH_SPAHM_DATA"])


@cache
def _labelled_rows(name: str) -> tuple[np.ndarray, np.ndarray]:
    if name == "mnist":
        file = np.load(data_folder() / "mnist.npz")
        return file["x_test"].reshape(-1, 784) / 255, file["y_test"]
    if name == "poses":
        table = pd.concat(map(pd.read_csv, sorted(data_folder().glob("mocap6/*_*.csv"))))
        return table.iloc[:, :12].to_numpy(), table["label"].to_numpy()
    if name == "voices":
        table = pd.read_csv(data_folder() / "sites" / "parkinsons.csv.gz")
        return table.iloc[:, -16:].to_numpy(), table["subject"].to_numpy()
    return getattr(datasets, f"load_{name}")(return_X_y=True)


@dataclass(frozen=True)
class Case:
    """A kind of problem, and the mean adjusted Rand index that the defaults must reach on it."""

    name: str
    draw: Callable[..., Problem]
    target: float | None = None
    seeds: int = 20


CASES = [
    Case("(20, 50, 50, 7)", partial(simulated, 20, 50, 50, 7), 0.99),
    Case("(20, 50, 50, 10)", partial(simulated, 20, 50, 50, 10), 0.93),
    Case("(50, 300, 8, 1), popularity 1/6", partial(simulated, 50, 300, 8, 1, 1 / 6), 0.99),
    Case("(100, 50, 8, 3)", partial(simulated, 100, 50, 8, 3), 0.96),
    Case("(10, 1300, 16, 1)", partial(simulated, 10, 1300, 16, 1), 0.99, seeds=3),
    Case("digits, 12 clients", partial(class_means, "digits", 12, 3, 6), 0.97),
]

OTHER_REAL_CASES = [
    Case("digits, 30 clients", partial(class_means, "digits", 30, 3, 6)),
    Case("wine, 8 clients", partial(class_means, "wine", 8, 1, 3)),
    Case("iris, 8 clients", partial(class_means, "iris", 8, 1, 3)),
    Case("breast cancer, 10 clients", partial(class_means, "breast_cancer", 10, 1, 2)),
]

# These need the real data. The defaults were chosen on other draws of them, from seed 100 up.
HELD_OUT_CASES = [
    Case("MNIST, 30 clients", partial(class_means, "mnist", 30, 3, 6)),
    Case("motion-capture poses, 12 clients", partial(class_means, "poses", 12, 4, 8)),
    Case("Parkinson's voices, 10 clients", partial(class_means, "voices", 10, 10, 20)),
]
