from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from tests.hmm.chains import CORNERS, gaussian_hmm, rotations, simulate
from torch_spahm._storage import write_tensors
from torch_spahm.errors import FormatError, InputError
from torch_spahm.hmm import HMM, FusedHMM, fit_hmm, fuse_models

HERE = Path(__file__).parent
MADE = simulate(CORNERS[:2] / 6, rotations(0.3, 2), lengths=(80, 80))


@pytest.fixture(scope="module")
def model():
    return fit_hmm(MADE.sequences, "autoregressive", restarts=1)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_it_decodes_and_scores_as_its_public_parameters_say(model, length):
    assert model.num_states == 2
    frames = np.random.default_rng(length).normal(size=(length, 2))
    paths, joints = list(product(range(2), repeat=length)), []
    for path in paths:
        spread = model._parameters.emissions.covariances[path[0], 2:, 2:]
        joint = float(model.start[path[0]].log())
        joint += multivariate_normal(model.means[path[0]], spread).logpdf(frames[0])
        for t, state in enumerate(path[1:], start=1):
            mean = model.intercepts[state] + model.coefficients[state] @ torch.tensor(frames[t - 1])
            joint += float(model.transitions[path[t - 1], state].log())
            joint += multivariate_normal(mean, model.covariances[state]).logpdf(frames[t])
        joints.append(joint)
    assert model.score(frames) == pytest.approx(logsumexp(joints))
    assert tuple(model.decode(frames).tolist()) == paths[np.argmax(joints)]
    chances = np.exp(joints - logsumexp(joints))
    np.testing.assert_allclose(model.state_probabilities(frames)[:, 1], chances @ paths)


def test_the_score_of_several_sequences_is_their_total(model):
    sequences = [MADE.sequences[0][:1], *MADE.sequences]
    assert model.score(sequences) == pytest.approx(sum(map(model.score, sequences)))


def test_results_are_on_the_sequences_device(model, device):
    frames = torch.tensor(MADE.sequences[0], device=device)
    assert model.decode(frames).device.type == device.type
    assert model.state_probabilities(frames).device.type == device.type


@pytest.mark.parametrize("method", ["decode", "score", "state_probabilities"])
def test_a_sequence_of_another_width_is_refused(model, method):
    with pytest.raises(InputError, match=r"expected shape \(frames, 2\).* got \(4, 3\)"):
        getattr(model, method)(np.ones((4, 3)))


def test_fitted_and_fused_models_survive_a_file(model, tmp_path):
    model.save(tmp_path / "local")
    loaded = HMM.load(tmp_path / "local")
    assert loaded.bounds == model.bounds
    assert loaded.score(MADE.sequences) == pytest.approx(model.score(MADE.sequences), rel=1e-12)

    fused = fuse_models([model, loaded])
    fused.save(tmp_path / "fused")
    again = FusedHMM.load(tmp_path / "fused")
    assert again.counts.tolist() == [2, 2]
    assert all(map(torch.equal, again.assignments, fused.assignments))
    assert again.score(MADE.sequences) == pytest.approx(fused.score(MADE.sequences), rel=1e-12)


def test_files_of_version_1_still_load():
    local = HMM.load(HERE / "hmm-v1.safetensors")
    assert local.score(CORNERS) == pytest.approx(gaussian_hmm(CORNERS[:2]).score(CORNERS))
    fused = FusedHMM.load(HERE / "fused-hmm-v1.safetensors")
    assert fused.counts.tolist() == [2, 1, 1]
    np.testing.assert_allclose(fused.means[fused.assignments[1]], CORNERS[1:3], atol=0.01)


def test_other_files_are_refused(tmp_path):
    with pytest.raises(FormatError, match="expected torch-spahm/fused-hmm, got torch-spahm/hmm"):
        FusedHMM.load(HERE / "hmm-v1.safetensors")
    write_tensors(tmp_path / "partial", "hmm", 1, {"atoms": torch.ones(1, 2)}, {})
    with pytest.raises(FormatError, match="damaged: expected the arrays of an HMM"):
        HMM.load(tmp_path / "partial")
