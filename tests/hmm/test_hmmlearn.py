import sys

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from tests.hmm.chains import CORNERS, gaussian_hmm, simulate
from torch_spahm.errors import InputError
from torch_spahm.hmm import fit_hmm, fuse_models

hmmlearn = pytest.importorskip("hmmlearn.hmm")


def fitted(states, covariance_type="full", seed=0):
    sequences = simulate(CORNERS, states=states, seed=seed).sequences
    model = hmmlearn.GaussianHMM(len(states), covariance_type, init_params="c")
    model.means_ = CORNERS[states] + 0.5
    model.startprob_ = np.full(len(states), 1 / len(states))
    model.transmat_ = 0.9 * np.eye(len(states)) + 0.1 / len(states)
    return model.fit(np.concatenate(sequences), list(map(len, sequences))), sequences


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_one_model_of_any_covariance_type_comes_through(covariance_type):
    model, (frames, _) = fitted([0, 1, 2], covariance_type)
    fused = fuse_models([model])
    assert torch.equal(fused.decode(frames), fused.assignments[0][model.predict(frames)])
    # The smoothing of the start, by one more sequence, costs up to log 2.
    assert fused.score(frames) == pytest.approx(model.score(frames), abs=0.7)


@pytest.mark.parametrize("with_data", [False, True])
def test_mixed_models_fuse(with_data):
    (one, first), (two, second) = fitted([0, 1, 2]), fitted([3, 2], "diag", seed=1)
    ours = fit_hmm(simulate(CORNERS, states=[0, 3], seed=2).sequences, restarts=1)
    fused = fuse_models([one, two, ours], data=[first, second, None] if with_data else None)
    assert fused.counts.tolist() == [2, 2, 2, 1]
    assert fused.frames.sum() == pytest.approx(810 if with_data else 20_270)
    new = simulate(CORNERS[:4], seed=3)
    assert adjusted_rand_score(new.paths[0], fused.decode(new.sequences[0])) > 0.97


def test_a_left_to_right_model_keeps_its_passing_states():
    model = hmmlearn.GaussianHMM(3, "diag")
    model.startprob_, model.means_, model.covars_ = [1, 0, 0], CORNERS[:3], np.ones((3, 2))
    model.transmat_ = [[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]]
    fused = fuse_models([model, model])
    assert fused.counts.tolist() == [2, 2, 2]
    assert torch.equal(fused.decode(CORNERS[:3]), fused.assignments[0])


def test_hmmlearn_decodes_and_scores_an_exported_model_alike():
    model = fuse_models([fitted([0, 1, 2])[0], gaussian_hmm(CORNERS[2:4])])
    exported, frames = model.to_hmmlearn(), simulate(CORNERS / 2).sequences[0]
    assert exported.score(frames) == pytest.approx(model.score(frames), rel=1e-10)
    assert exported.predict(frames).tolist() == model.decode(frames).tolist()
    np.testing.assert_allclose(
        exported.predict_proba(frames), model.state_probabilities(frames), atol=1e-9
    )


def test_what_does_not_convert_is_refused(monkeypatch):
    with pytest.raises(InputError, match="Client 0: expected a fitted GaussianHMM"):
        fuse_models([hmmlearn.GaussianHMM(2)])
    with pytest.raises(InputError, match=r"Client 0: .* got GMMHMM"):
        fuse_models([hmmlearn.GMMHMM(2)])
    with pytest.raises(InputError, match=r"Client 0: .*expected shape \(frames, 2\)"):
        fuse_models([fitted([0, 1])[0]], data=[np.ones((5, 3))])
    with pytest.raises(InputError, match="no autoregressive emissions"):
        fit_hmm(CORNERS, "autoregressive", restarts=1).to_hmmlearn()
    monkeypatch.setitem(sys.modules, "hmmlearn.hmm", None)
    with pytest.raises(ImportError, match=r"torch-spahm\[hmmlearn\]"):
        fuse_models([gaussian_hmm(CORNERS)]).to_hmmlearn()


def test_sequences_of_another_model_or_channel_order_are_refused():
    (one, first), (two, second) = fitted([0, 1, 2]), fitted([3, 2], seed=1)
    for data in ([second, first], [[-x[:, ::-1] for x in first], second]):
        with pytest.raises(InputError, match="Client 0: expected the sequences that this model"):
            fuse_models([one, two], data=data)


def test_a_variational_model_weighs_by_the_frames_that_it_counted():
    from hmmlearn.vhmm import VariationalGaussianHMM

    frames = simulate(CORNERS, states=[0, 1]).sequences[0]
    model = VariationalGaussianHMM(2, random_state=0).fit(frames)
    assert fuse_models([model]).frames.sum() == pytest.approx(len(frames))
    with pytest.raises(InputError, match="it recorded others"):
        fuse_models([model], data=[frames + 9])
