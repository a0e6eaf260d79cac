"""The Dirichlet-process mixture beside scikit-learn's `BayesianGaussianMixture`.

python benchmarks/dp_mixture.py speed     # 100,000 points in 10 dimensions
python benchmarks/dp_mixture.py starts    # how many random starts end at the same partition
"""

import argparse
import time
import warnings
from collections import Counter

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import BayesianGaussianMixture

from torch_spahm.mixtures import DirichletProcessMixture

MODELS = {
    "DirichletProcessMixture": lambda seed: DirichletProcessMixture(random_state=seed),
    "BayesianGaussianMixture": lambda seed: BayesianGaussianMixture(
        n_components=20, random_state=seed
    ),
}


def draw(centres, num_rows, rng):
    """Draw from Gaussians with random axes, along which the sd is between 0.6 and 1.4."""
    count, width = centres.shape
    labels = np.arange(num_rows) % count
    x = rng.normal(size=(num_rows, width))
    for k in range(count):
        axes = np.linalg.qr(rng.normal(size=(width, width))).Q
        x[labels == k] = centres[k] + x[labels == k] * rng.uniform(0.6, 1.4, width) @ axes
    return x, labels


def speed(arguments):
    print(f"{'centres sd':>10}  {'model':24}{'wall s':>8}{'CPU s':>8}{'clusters':>10}{'ARI':>7}")
    for spread in (4.0, 1.5):  # far apart, then overlapping
        rng = np.random.default_rng(0)
        x, truth = draw(spread * rng.normal(size=(10, 10)), arguments.rows, rng)
        for name, make in MODELS.items():
            wall, cpu = time.perf_counter(), time.process_time()
            labels = make(0).fit_predict(x)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            found, ari = len(set(labels)), adjusted_rand_score(truth, labels)
            print(f"{spread:10}  {name:24}{wall:8.1f}{cpu:8.1f}{found:10}{ari:7.3f}", flush=True)


def starts(arguments):
    print(f"{'data set':>8}  {'model':24}{'agreeing':>9}{'partitions':>12}{'sizes':>8}")
    square = arguments.side * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    for data_seed in range(arguments.data_sets):
        x, _ = draw(square, 200, np.random.default_rng(data_seed))
        for name, make in MODELS.items():
            ends = Counter(canonical(make(seed).fit_predict(x)) for seed in range(arguments.starts))
            [(commonest, agreeing)] = ends.most_common(1)
            sizes = sorted(Counter(commonest).values(), reverse=True)
            print(f"{data_seed:8}  {name:24}{agreeing:9}{len(ends):12}   {sizes}", flush=True)


def canonical(labels):
    """Name each cluster by its first row."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return tuple(first[inverse].tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["speed", "starts"])
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--starts", type=int, default=100)
    parser.add_argument("--data-sets", type=int, default=5)
    parser.add_argument("--side", type=float, default=6, help="of the square of four centres")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)  # scikit-learn's, at its 100 iterations
    {"speed": speed, "starts": starts}[arguments.study](arguments)


if __name__ == "__main__":
    main()
