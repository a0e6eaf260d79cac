"""One simulated federation, and every method's score on it."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from torch_spahm import Gaussian, fuse
from torch_spahm.experiments._study import Scores

NUM_CENTROIDS = 50
WIDTH = 50
MEAN = 2.0
PRIOR_VARIANCE = 50.0
POINTS_PER_CLIENT = 5000
POINT_SD = 0.1

_LOCAL_RESTARTS = 2
_GLOBAL_RESTARTS = 10


@dataclass(frozen=True)
class Federation:
    """Simulated clients. A centroid that drew no point counts as absent: nothing can find it.

    Attributes:
        centroids: (L, D) the global centroids that some client holds.
        local_centroids: Each client's noisy copies of some of them, (L_j, D).
        points: Each client's data, (n, D).
    """

    centroids: np.ndarray
    local_centroids: list[np.ndarray]
    points: list[np.ndarray]

    @classmethod
    def draw(cls, noise: float, num_clients: int, seed: int) -> "Federation":
        rng = np.random.default_rng(seed)
        centroids = rng.normal(MEAN, np.sqrt(PRIOR_VARIANCE), (NUM_CENTROIDS, WIDTH))
        popularity, used = rng.random(NUM_CENTROIDS), np.zeros(NUM_CENTROIDS, dtype=bool)
        local_centroids, points = [], []
        for _ in range(num_clients):
            held = rng.permutation(np.flatnonzero(rng.random(NUM_CENTROIDS) < popularity))
            sizes = rng.multinomial(POINTS_PER_CLIENT, rng.dirichlet(np.ones(len(held))))
            held, sizes = held[sizes > 0], sizes[sizes > 0]
            used[held] = True
            local_centroids.append(rng.normal(centroids[held], noise))
            rows = POINT_SD * rng.standard_normal((POINTS_PER_CLIENT, WIDTH), dtype=np.float32)
            rows += local_centroids[-1].repeat(sizes, axis=0)
            points.append(rows)
        return cls(centroids[used], local_centroids, points)


def score_methods(federation: Federation, seed: int) -> Scores:
    """Return each method's Hausdorff distance and, for SPAHM, what it learned."""
    local = [
        KMeans(len(truth), n_init=_LOCAL_RESTARTS, random_state=seed).fit(points)
        for truth, points in zip(federation.local_centroids, federation.points, strict=True)
    ]
    estimated = [model.cluster_centers_.astype(np.float64) for model in local]
    scores: Scores = {}
    for method, atoms in (("spahm", estimated), ("spahm-true", federation.local_centroids)):
        fusion = fuse(atoms, family=Gaussian(isotropic=True), seed=seed)
        learned = vars(fusion.family)
        scores[method] = {
            "hausdorff": hausdorff(fusion.atoms.numpy(), federation.centroids),
            "extra_atoms": len(fusion.atoms) - len(federation.centroids),
            "mean": float(learned["mean"].mean()),
            "prior_sd": float(learned["prior_variance"].mean().sqrt()),
            "noise_sd": float(learned["noise_variance"].mean().sqrt()),
        }

    count, stacked = len(federation.centroids), np.concatenate(estimated)
    sizes = np.concatenate([np.bincount(m.labels_, minlength=m.n_clusters) for m in local])
    baselines = {
        "kmeans-pooled": pooled_kmeans(federation.points, stacked, sizes, count, seed),
        "kmeans-matching": _restarted(count, seed).fit(stacked),
    }
    for method, model in baselines.items():
        scores[method] = {"hausdorff": hausdorff(model.cluster_centers_, federation.centroids)}
    return scores


def pooled_kmeans(
    points: list[np.ndarray], centroids: np.ndarray, sizes: np.ndarray, count: int, seed: int
) -> KMeans:
    """Run k-means on all points, from the best of several restarts on their weighted centroids.

    The clusters are so tight that the centroids stand in for the points at a fraction of the cost.
    """
    start = _restarted(count, seed).fit(centroids, sample_weight=sizes).cluster_centers_
    return KMeans(count, init=start, n_init=1, copy_x=False).fit(np.concatenate(points))


def hausdorff(first: np.ndarray, second: np.ndarray) -> float:
    """Return the furthest that a row of either set lies from the other set."""
    distances = cdist(first, second)
    return float(max(distances.min(0).max(), distances.min(1).max()))


def _restarted(count: int, seed: int) -> KMeans:
    return KMeans(count, n_init=_GLOBAL_RESTARTS, random_state=seed)
