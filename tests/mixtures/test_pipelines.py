import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import BisectingKMeans, KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from torch_spahm.errors import InputError
from torch_spahm.mixtures import FusedMixture, fuse_models

CENTRES = np.array([[0, 0], [9, 0], [0, 9], [9, 9]])
LABELS = [np.repeat(held, 40) for held in ([0, 3], [1, 2], [0, 1, 2], [3, 2, 0])]
# In raw units the first column's noise would drown the second column.
ROWS = [
    pd.DataFrame(np.random.default_rng(j).normal(CENTRES[own]) * [1e4, 1e-3], columns=["a", "b"])
    for j, own in enumerate(LABELS)
]
EVERYONE = pd.concat(ROWS)


def fitted(scaler, clustering, rows=ROWS):
    return [make_pipeline(scaler(), clustering(len(x) // 40, random_state=0)).fit(x) for x in rows]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scaler", "clustering"),
    [(StandardScaler, KMeans), (MinMaxScaler, GaussianMixture), (RobustScaler, BisectingKMeans)],
)
def test_sites_with_their_own_scalers_share_their_clusters(scaler, clustering, tmp_path):
    fuse_models(fitted(scaler, clustering)).save(tmp_path / "fused")
    fused = FusedMixture.load(tmp_path / "fused")
    assert fused.counts.tolist() == [3, 3, 2, 2]
    assert adjusted_rand_score(np.concatenate(LABELS), fused.model.predict(EVERYONE)) == 1


def test_refinement_gives_the_pipeline_of_the_pooled_rows():
    rows = [x.assign(c=j * 1e-6) for j, x in enumerate(ROWS[2:])]  # constant at each site
    fused = fuse_models(fitted(StandardScaler, KMeans, rows), data=rows, refinement_rounds=5).model
    scaler = StandardScaler().fit(pd.concat(rows))
    np.testing.assert_allclose(fused[0].scale_, scaler.scale_)
    scaled, centres = scaler.transform(pd.concat(rows)), fused[1].cluster_centers_
    pooled = KMeans(len(centres), init=centres).fit(scaled)
    np.testing.assert_allclose(centres, pooled.cluster_centers_, atol=1e-9)


def test_what_cannot_share_units_is_refused():
    with pytest.raises(InputError, match=r"Client 0: Expected only scalers .* got PCA"):
        fuse_models(fitted(PCA, KMeans))
    with pytest.raises(InputError, match=r"Client 1: expected a scaler first"):
        fuse_models([fitted(StandardScaler, KMeans)[0], KMeans(2).fit(ROWS[1])])
