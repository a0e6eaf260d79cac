import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import adjusted_rand_score

from tests.hmm.chains import CORNERS, gaussian_hmm, rotations, simulate
from torch_spahm.errors import InputError
from torch_spahm.hmm import fit_hmm, fuse_models
from torch_spahm.hmm._matching import log_base_measure
from torch_spahm.hmm._moments import Moments

HELD = [[0, 1, 2], [3, 2], [1, 4, 3, 0]]


@pytest.mark.parametrize("emission", ["gaussian", "autoregressive"])
def test_the_fused_model_knows_every_clients_states(emission):
    truth = (CORNERS[:5], None)
    if emission == "autoregressive":
        truth = (np.zeros((5, 2)), rotations(0.3, -0.9, 1.5, -2.1, 2.8))
    options = {"lengths": [100] * 5, "stay": 0.96}
    models = [
        fit_hmm(simulate(*truth, states=held, seed=j, **options).sequences, emission, restarts=1)
        for j, held in enumerate(HELD)
    ]
    fused = fuse_models(models)
    assert fused.counts.tolist() == [2, 2, 2, 2, 1]

    new = simulate(*truth, seed=9, **options)
    found = torch.cat([fused.decode(sequence) for sequence in new.sequences])
    assert adjusted_rand_score(np.concatenate(new.paths), found) > 0.9
    assert fused.score(new.sequences) > max(model.score(new.sequences) for model in models) + 100


def test_pooled_emissions_are_those_of_the_pooled_frames():
    rng = np.random.default_rng(0)
    parts = [rng.normal(1e6, 1, (count, 2)) for count in (30, 200)]
    models = [
        gaussian_hmm([x.mean(0)], frames=len(x), covariances=np.cov(x.T, bias=True)[None])
        for x in parts
    ]
    fused, frames = fuse_models(models), np.concatenate(parts)
    assert fused.frames.tolist() == [230]
    np.testing.assert_allclose(fused.means[0], frames.mean(0), rtol=1e-14)
    np.testing.assert_allclose(fused.covariances[0], np.cov(frames.T, bias=True), atol=1e-8)


@pytest.mark.parametrize("width", [2, 3])
def test_no_clients_prior_leaks_into_a_shared_state(width):
    rng = np.random.default_rng(0)
    scales = np.array([[1, 1, 1], [30, 1, 1], [1, 30, 1]])[:, :width]
    data = [[rng.normal(0, scales[state], (150, width)) for state in (0, own)] for own in (1, 2)]
    options = {"noise_prior": 4, "restarts": 2}
    fused = fuse_models([fit_hmm(sequences, **options) for sequences in data])
    joint = fit_hmm([*data[0], *data[1]], **options)
    assert fused.counts.tolist() == [2, 1, 1]
    np.testing.assert_allclose(fused.covariances[0], joint.covariances[0], atol=0.1)


def test_transitions_are_pooled_through_the_matching():
    one = gaussian_hmm(CORNERS[:2], frames=100, transitions=[[0.9, 0.1], [0.2, 0.8], [1, 0]])
    two = gaussian_hmm(CORNERS[[2, 1]], frames=300, transitions=[[0.7, 0.3], [0.5, 0.5], [0, 1]])
    fused = fuse_models([one, two])
    order = [*fused.assignments[0].tolist(), int(fused.assignments[1][0])]
    counts = np.array([[90, 10, 0], [20, 80 + 150, 150], [0, 90, 210], [1, 1, 0]])
    counts = counts + np.array([100, 400, 300]) / 800
    expected = counts / counts.sum(1, keepdims=True)
    np.testing.assert_allclose(fused.transitions[order][:, order], expected[:3])
    np.testing.assert_allclose(fused.start[order], expected[3])


@pytest.mark.parametrize("frames", [30, 1e3, 1e9])
def test_slightly_different_copies_match_however_many_frames_they_have(frames):
    rng = np.random.default_rng(0)
    copies = [CORNERS[held] + rng.normal(0, 0.2, (len(held), 2)) for held in HELD]
    fused = fuse_models([gaussian_hmm(means, frames=frames) for means in copies])
    assert adjusted_rand_score(np.concatenate(HELD), torch.cat(fused.assignments)) == 1


def test_max_frames_sets_how_far_copies_may_differ():
    models = [gaussian_hmm(CORNERS[:3] + shift, frames=1e5) for shift in (0, 0.3)]
    assert fuse_models(models).num_states == 3
    assert fuse_models(models, max_frames=1e5).num_states == 6


def test_the_base_measure_turns_the_frames_density_into_their_moments():
    mean, covariance = np.array([0.3, -0.2]), np.array([[1.5, 0.4], [0.4, 0.8]])
    counts = np.array([4.0, 9.0, 50.0])
    frames = -counts * (2 * np.log(2 * np.pi) + covariance.trace() + mean @ mean) / 2
    moments = [
        stats.multivariate_normal(cov=np.eye(2) / n).logpdf(mean)
        + stats.wishart(n - 1, np.eye(2) / n).logpdf(covariance)
        for n in counts
    ]
    states = Moments(counts, np.tile(mean, (3, 1)), np.tile(covariance, (3, 1, 1)))
    assert np.ptp(frames + log_base_measure(states, 2) - moments) < 1e-10


def test_states_that_share_only_their_mean_stay_apart():
    wide = gaussian_hmm([[0, 0]], covariances=25 * np.eye(2)[None])
    assert fuse_models([wide, gaussian_hmm([[0, 0]])]).num_states == 2


def test_the_order_of_the_clients_does_not_matter():
    models = [gaussian_hmm(CORNERS[held] + j / 10) for j, held in enumerate(HELD)]
    assert fuse_models(models).score(CORNERS) == pytest.approx(
        fuse_models(models[::-1]).score(CORNERS), rel=1e-12
    )


def test_one_model_keeps_its_states():
    fused = fuse_models([gaussian_hmm(CORNERS)])
    np.testing.assert_allclose(fused.means[fused.assignments[0]], CORNERS, atol=0.01)


def test_a_given_matching_is_used_even_within_one_client():
    models = [gaussian_hmm(CORNERS[:2]), gaussian_hmm(CORNERS[2:4])]
    fused = fuse_models(models, assignments=[[0, 0], np.array([1, 0])])
    assert fused.counts.tolist() == [2, 1]
    np.testing.assert_allclose(fused.means, [CORNERS[[0, 1, 3]].mean(0), CORNERS[2]], atol=0.03)
    np.testing.assert_allclose(fused.transitions.sum(1), 1)


FLAT = gaussian_hmm(CORNERS[:2])


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([], {}, "at least one client"),
        (FLAT, {}, "a list of models, got one HMM"),
        ([FLAT, "model"], {}, "Client 1: expected an HMM, or hmmlearn's .* got str"),
        ([FLAT, gaussian_hmm(np.eye(3))], {}, "Client 1: expected .* width 2, .* got .* width 3"),
        ([FLAT], {"data": [CORNERS]}, "Client 0: expected no sequences"),
        ([FLAT], {"data": []}, "data: expected one for each of 1 models"),
        ([FLAT], {"max_frames": 0}, "max_frames: expected"),
        ([FLAT, FLAT], {"assignments": [[0, 1], [0]]}, "Client 1: assignments: expected 2 integ"),
        ([FLAT], {"assignments": [[0, 0.5]]}, "Client 0: assignments: expected 2 integers"),
        ([FLAT], {"assignments": [[0, 2]]}, "without a gap"),
        ([FLAT], {"assignments": [[0, -1]]}, "from 0 up"),
    ],
)
def test_what_cannot_be_fused_is_refused(models, options, message):
    with pytest.raises(InputError, match=message):
        fuse_models(models, **options)


def test_kinds_of_emission_are_told_apart_though_their_atoms_are_equally_wide():
    lagged = fit_hmm(CORNERS[:, :1], "autoregressive", restarts=1)
    with pytest.raises(InputError, match=r"Client 1: expected gaussian .* got autoregressive"):
        fuse_models([FLAT, lagged])


def test_states_of_fewer_frames_than_channels_fuse():
    fused = fuse_models([fit_hmm(np.eye(5)[:3] + shift) for shift in (0, 0.1)])
    assert fused.frames.sum() == pytest.approx(6)
    assert np.isfinite(fused.score(np.eye(5)))


def test_a_channel_that_is_constant_everywhere_does_not_spoil_the_matching():
    made = [simulate(CORNERS, states=held, seed=j) for j, held in enumerate(HELD[:2])]
    data = [[np.pad(x, ((0, 0), (0, 1)), constant_values=7) for x in m.sequences] for m in made]
    fused = fuse_models([fit_hmm(sequences, restarts=1) for sequences in data])
    assert fused.counts.tolist() == [2, 1, 1, 1]
