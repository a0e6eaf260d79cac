"""Federated k-means on handwritten digits, where each client sees only a few classes.

Ten clients each cluster their own images. They have different numbers of clusters, in no common
order, and nobody knows how many there are in all. We fuse their models, refine the result without
moving an image, and compare it with the alternatives.

    python examples/federated_digits.py --out results/digits
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score, pairwise_distances_argmin_min

from torch_spahm import mixtures

NUM_CLIENTS = 10


def federate(images, digits, seed):
    """Give each client three or four of the digits, and let it run k-means on its own images."""
    rng = np.random.default_rng(seed)
    ring = rng.permutation(10)
    classes = [ring[(j + np.array([0, 1, 3, 7][: 3 + j % 2])) % 10] for j in range(NUM_CLIENTS)]
    holders = [[j for j in range(NUM_CLIENTS) if digit in classes[j]] for digit in range(10)]
    owners = np.array([rng.choice(holders[digit]) for digit in digits])
    data = [images[owners == j] for j in range(NUM_CLIENTS)]
    models = [
        KMeans(len(own), n_init=10, random_state=seed).fit(x)
        for own, x in zip(classes, data, strict=True)
    ]
    return models, data


def average_by_index(models):
    """What FedAvg does: average everyone's first centroid, everyone's second, and so on."""
    centroids = np.concatenate([model.cluster_centers_ for model in models])
    index = np.concatenate([np.arange(model.n_clusters) for model in models])
    rows = np.concatenate([[len(model.labels_)] * model.n_clusters for model in models])
    return np.array(
        [np.average(centroids[index == i], 0, rows[index == i]) for i in range(index.max() + 1)]
    )


def compare(images, digits, seed):
    """Return each method's centroids."""
    models, data = federate(images, digits, seed)

    # One round, with nothing but the fitted models. `fused.model` is an ordinary KMeans.
    fused = mixtures.fuse_models(models)
    count = fused.model.n_clusters
    print(f"{sum(m.n_clusters for m in models)} local clusters became {count} global ones.")
    print(f"Those of client 0 are now numbers {fused.assignments[0].tolist()}.")

    # Further rounds, in which each client sends the size and mean of its share of each cluster.
    refined = mixtures.fuse_models(models, data=data, refinement_rounds=100)
    print(f"Refinement took {len(refined.scores)} rounds.")

    # The other methods cannot find the number of clusters, so they are given ours.
    centroids = np.concatenate([model.cluster_centers_ for model in models])
    sizes = np.concatenate([np.bincount(model.labels_) for model in models])
    of_centroids = KMeans(count, n_init=10, random_state=seed).fit(centroids, sample_weight=sizes)
    pooled = KMeans(count, n_init=10, random_state=seed).fit(images)
    return {
        "index-wise average": average_by_index(models),
        "k-means on centroids": of_centroids.cluster_centers_,
        "SPAHM": fused.model.cluster_centers_,
        "SPAHM, refined": refined.model.cluster_centers_,
        "pooled k-means": pooled.cluster_centers_,
    }


def score(centroids, images, digits):
    """Return the inertia on all images, and the clusters' agreement with the digits."""
    labels, distances = pairwise_distances_argmin_min(images, centroids)
    return np.square(distances).sum(), adjusted_rand_score(digits, labels)


def draw(methods, images, digits):
    columns = max(map(len, methods.values()))
    figure = Figure(figsize=(9, 3))
    rows = figure.subplots(len(methods))
    figure.subplots_adjust(left=0.2, right=1, top=0.98, bottom=0.02)
    for axes, (name, centroids) in zip(rows, methods.items(), strict=True):
        nearest, _ = pairwise_distances_argmin_min(centroids, images)
        tiles = np.zeros((columns, 8, 9))
        tiles[: len(centroids), :, :8] = centroids[digits[nearest].argsort()].reshape(-1, 8, 8)
        axes.imshow(np.hstack(tiles), cmap="gray_r", vmin=0, vmax=16)
        axes.text(-2, 3.5, name, ha="right", va="center")
        axes.set_axis_off()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results/digits"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=1, help="splits, with the seeds that follow")
    arguments = parser.parse_args()

    images, digits = load_digits(return_X_y=True)
    runs = [compare(images, digits, arguments.seed + i) for i in range(arguments.repeats)]
    scores = {
        name: np.array([score(run[name], images, digits) for run in runs]) for name in runs[0]
    }
    print(f"\n{'method':22}{'clusters':>9}{'inertia':>11}{'vs pooled':>11}{'worst':>8}{'ARI':>7}")
    for name, found in scores.items():
        count = np.mean([len(run[name]) for run in runs])
        excess = found[:, 0] / scores["pooled k-means"][:, 0] - 1
        inertia, ari = found.mean(0)
        print(
            f"{name:22}{count:9.3g}{inertia:11,.0f}{excess.mean():+11.1%}{excess.max():+8.1%}"
            f"{ari:7.2f}"
        )
    arguments.out.mkdir(parents=True, exist_ok=True)
    draw(runs[0], images, digits).savefig(arguments.out / "digits.png")


if __name__ == "__main__":
    main()
