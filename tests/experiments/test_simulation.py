import numpy as np
import pytest
from scipy.spatial.distance import directed_hausdorff
from sklearn.cluster import KMeans

from torch_spahm.experiments.simulation import Point, _trial, sweeps


def test_hausdorff_looks_both_ways():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(5, 3)), rng.normal(size=(9, 3))
    expected = max(directed_hausdorff(first, second)[0], directed_hausdorff(second, first)[0])
    assert _trial.hausdorff(first, second) == pytest.approx(expected)
    assert _trial.hausdorff(second, first) == pytest.approx(expected)


def test_what_is_not_fixed_is_swept():
    both = sweeps(None, None)
    assert (both["noise"][0], both["noise"][-1]) == ((0.1, 20), (10, 20))
    assert (both["clients"][0], both["clients"][-1]) == ((1, 10), (1, 100))
    assert {point.noise for point in sweeps(0, None)["clients"]} == {0}
    assert list(sweeps(None, 5)) == ["noise"]
    assert list(sweeps(2, 5).values()) == [[Point(2, 5)]]


def test_the_pooled_baseline_is_as_good_as_restarts_on_all_points(monkeypatch):
    monkeypatch.setattr(_trial, "POINTS_PER_CLIENT", 500)
    federation = _trial.Federation.draw(noise=4, num_clients=6, seed=0)
    pairs = zip(federation.local_centroids, federation.points, strict=True)
    local = [KMeans(len(truth), random_state=0).fit(points) for truth, points in pairs]
    centroids = np.concatenate([model.cluster_centers_ for model in local])
    sizes = np.concatenate([np.bincount(model.labels_) for model in local])
    count = len(federation.centroids)
    plain = KMeans(count, n_init=10, random_state=0).fit(np.concatenate(federation.points))
    pooled = _trial.pooled_kmeans(federation.points, centroids, sizes, count, seed=0)
    assert pooled.inertia_ < 1.03 * plain.inertia_
