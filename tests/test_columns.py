"""Data frames with the same columns in another order are aligned by name, or else refused."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.decomposition import LatentDirichletAllocation

from torch_spahm import Fusion, InputError, fuse, gp, hmm, mixtures, nn, run_rounds, topics
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

LEVELS, SWAPPED = np.array([[0.0, 8], [8, 16], [16, 0]]), ["b", "a"]


def frame(seed, repeats=1):
    rows = np.random.default_rng(seed).normal(LEVELS.repeat(repeats, 0), 0.3)
    return pd.DataFrame(rows, columns=["a", "b"])


def network(frames):
    models = [torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.ReLU(), torch.nn.Linear(4, 3))]
    return nn.fuse_models(models * 2, data=[(x, np.arange(60) // 20) for x in frames])


def clusters(frames):
    models = [KMeans(3, random_state=0).fit(x.to_numpy()) for x in frames]
    return mixtures.fuse_models(models, data=frames)


def chains(frames):
    return hmm.fuse_models([hmm.fit_hmm(x, restarts=1) for x in frames])


def scaling(frames):
    return run_rounds(gp.ScalingAggregator(), map(gp.ScalingClient, frames))


@pytest.mark.parametrize("fusing", [network, clusters, chains, scaling])
def test_a_site_with_its_columns_in_another_order_is_refused(fusing):
    with pytest.raises(InputError, match=r"Client 1: expected the columns \['a', 'b'\]"):
        fusing([frame(0, 20), frame(1, 20)[SWAPPED]])


def test_flower_leaves_out_atoms_in_another_order_and_names_the_columns():
    frames = [frame(0), frame(1), frame(2), frame(3)[SWAPPED]]
    app = client_app(lambda context, _: frames[context.node_config["partition-id"]])
    arrays = simulate(SPAHMStrategy(), app, 4).arrays
    np.testing.assert_allclose(np.sort(arrays["atoms"].numpy(), 0), np.sort(LEVELS, 0), atol=1)
    assert arrays.lost == ["3"]
    assert arrays["feature_names"].numpy().tobytes() == b'["a", "b"]'


def test_a_saved_fusion_matches_a_frame_by_name(tmp_path):
    fuse([frame(j) for j in range(4)]).save(tmp_path / "fusion")
    fusion = Fusion.load(tmp_path / "fusion")
    np.testing.assert_allclose(fusion.atoms[fusion.match(frame(9)[SWAPPED])], LEVELS, atol=1)
    with pytest.raises(InputError, match="warm_start has the columns"):
        fuse([frame(j)[SWAPPED] for j in range(4)], warm_start=fusion)


def test_a_saved_hmm_reads_a_frame_by_name(tmp_path):
    chains([frame(0, 20), frame(1, 20)]).save(tmp_path / "hmm")
    model, new = hmm.FusedHMM.load(tmp_path / "hmm"), frame(2, 20)
    assert model.score(new[SWAPPED]) == model.score(new.to_numpy())
    assert torch.equal(model.decode(new[SWAPPED]), model.decode(new.to_numpy()))


def test_fused_topics_read_a_frame_by_word():
    counts = np.random.default_rng(0).poisson(9 * np.eye(3).repeat(10, 0))
    documents = pd.DataFrame(counts, columns=["x", "y", "z"])
    model = topics.fuse_models(
        [LatentDirichletAllocation(3, random_state=0).fit(documents)] * 2
    ).model
    np.testing.assert_array_equal(
        model.transform(documents[["z", "x", "y"]]), model.transform(counts)
    )
    assert model.perplexity(documents[["z", "x", "y"]]) == model.perplexity(counts)
