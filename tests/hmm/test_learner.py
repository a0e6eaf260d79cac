import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from tests.hmm.chains import CORNERS, rotations, simulate
from torch_spahm.errors import ConvergenceWarning, InputError
from torch_spahm.hmm import fit_hmm, fuse_models

SMALL = simulate(CORNERS[:2], lengths=(50, 40), stay=0.9)


def agreement(model, made):
    found = torch.cat([model.decode(sequence) for sequence in made.sequences])
    return adjusted_rand_score(np.concatenate(made.paths), found)


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("seed", range(2))
def test_it_recovers_gaussian_states_and_their_number(count, seed):
    made = simulate(CORNERS[:count], lengths=(120, 100, 90), seed=seed)
    model = fit_hmm(made.sequences, seed=seed, restarts=2)
    assert model.num_states == count
    assert agreement(model, made) > 0.98
    assert torch.cdist(torch.tensor(CORNERS[:count]), model.means).min(1).values.max() < 0.6
    assert model.frames.sum() == pytest.approx(310)
    assert np.diff(model.bounds).min() > -1e-8


def test_it_recovers_states_that_differ_only_in_their_dynamics():
    dynamics = rotations(0.3, -0.8, 2)
    made = simulate(np.zeros((3, 2)), dynamics, stay=0.97, lengths=[150] * 4)
    model = fit_hmm(made.sequences, "autoregressive", restarts=2)
    assert model.num_states == 3
    assert agreement(model, made) > 0.95
    gaps = torch.cdist(torch.tensor(dynamics).flatten(1), model.coefficients.flatten(1))
    assert gaps.min(1).values.max() < 0.15
    np.testing.assert_allclose(model.covariances, np.tile(np.eye(2), (3, 1, 1)), atol=0.35)
    assert np.diff(model.bounds).min() > -1e-8


def test_without_stickiness_it_learns_a_chain_that_seldom_stays():
    made = simulate(CORNERS[:3], stay=0.2)
    model = fit_hmm(made.sequences, stickiness=0, restarts=2)
    assert agreement(model, made) > 0.95
    np.testing.assert_allclose(model.transitions.diagonal(), 0.2, atol=0.12)


def test_the_noise_of_far_apart_states_is_learned_unless_a_prior_is_given():
    sequences = simulate(1000 * CORNERS[:3]).sequences
    assert fit_hmm(sequences, restarts=2).covariances.max() < 1.5
    assert fit_hmm(sequences, restarts=2, noise_prior=1).covariances.max() > 1000


def test_the_restart_with_the_best_bound_is_kept():
    seen = []
    model = fit_hmm(simulate(CORNERS[:4], stay=0.2).sequences, stickiness=0, progress=seen.append)
    assert len(seen) == 4
    assert min(seen) < model.bounds[-1] == max(seen)


def test_the_channels_units_change_only_the_bounds_constant():
    plain = fit_hmm(SMALL.sequences, restarts=1)
    moved = fit_hmm([x * [1e-6, 1e3] + [1, 1e9] for x in SMALL.sequences], restarts=1)
    np.testing.assert_allclose(moved.transitions, plain.transitions, atol=1e-5)
    assert moved.bounds[-1] == pytest.approx(plain.bounds[-1] - 90 * np.log(1e-3), abs=1e-3)


@pytest.mark.parametrize("emission", ["gaussian", "autoregressive"])
def test_constant_and_repeated_channels_are_harmless(emission):
    made = simulate(CORNERS[:3], lengths=(120, 120))
    made.sequences = [np.column_stack([x, np.full(len(x), 0.1), x[:, 0]]) for x in made.sequences]
    assert agreement(fit_hmm(made.sequences, emission, restarts=2), made) > 0.95


def test_sequences_of_one_frame_are_a_mixture():
    made = simulate(CORNERS[:2], lengths=[1] * 80, stay=0.5)
    model = fit_hmm(made.sequences, restarts=2)
    assert model.num_states == 2
    assert agreement(model, made) == 1


def test_one_frame_teaches_an_autoregressive_model_nothing():
    options = {"emission": "autoregressive", "restarts": 1}
    with_it = fit_hmm([np.ones((1, 2)), *SMALL.sequences], **options)
    assert with_it.bounds == fit_hmm(SMALL.sequences, **options).bounds
    with pytest.raises(InputError, match=r"got 0\. An autoregressive model does not learn"):
        fit_hmm([np.ones((1, 2))] * 5, **options)


@pytest.mark.parametrize("frames", [[[1.0, 2.0], [3.0, 5.0], [0.0, 1.0]], np.ones((20, 2))])
@pytest.mark.parametrize("emission", ["gaussian", "autoregressive"])
def test_next_to_no_data_gives_one_state(frames, emission):
    model = fit_hmm(frames, emission)
    assert model.num_states == 1
    assert np.isfinite(model.score(frames))


def test_every_form_of_input_gives_the_same_model(device):
    frames = SMALL.sequences[0][:30, :1].round()
    tensor = torch.tensor(frames, device=device, dtype=torch.float32, requires_grad=True)
    forms = [frames, frames[:, 0], frames[None], frames.tolist(), iter([frames]), [tensor]]
    forms += [frames.astype(int), pd.DataFrame(frames)]
    assert len({fit_hmm(form, restarts=1, max_states=4).bounds for form in forms}) == 1


def test_it_leaves_global_random_state_alone():
    before = np.random.get_state()[1].copy(), torch.get_rng_state()  # noqa: NPY002
    fit_hmm(SMALL.sequences, restarts=2)
    assert (np.random.get_state()[1] == before[0]).all()  # noqa: NPY002
    assert torch.equal(torch.get_rng_state(), before[1])


@pytest.mark.parametrize("limit", ["max_iterations", "max_states"])
def test_a_limit_that_binds_is_named(limit):
    with pytest.warns(ConvergenceWarning, match=f"{limit}=2"):
        fit_hmm(SMALL.sequences, restarts=2, **{limit: 2})


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([], "at least one sequence"),
        ([[1.0, 2.0]], "at least 2 frames to learn from, got 1"),
        ([np.ones((4, 2)), np.ones((0, 2))], r"Sequence 1: .* at least one frame, got \(0, 2\)"),
        ([np.ones((4, 2)), np.ones((4, 3))], r"Sequence 1: expected shape \(frames, 2\)"),
        ([np.ones((4, 1)), [[1], [np.nan]]], "Sequence 1, frame 1, channel 0: .* got nan"),
        ([np.ones(4), np.ones(4)], "a list of vectors"),
        ([[1, 2], [3]], "one table of numbers"),
        (np.ma.masked_less([1.0, -1.0, 2.0], 0), "masked"),
        ("walk.csv", "real numbers"),
        (None, "real numbers"),
    ],
)
def test_bad_sequences_are_refused(sequences, message):
    with pytest.raises(InputError, match=message):
        fit_hmm(sequences)


@pytest.mark.parametrize(
    "option",
    [
        {"emission": "ar"},
        {"seed": -1},
        {"restarts": 0},
        {"max_states": 2.5},
        {"stickiness": -1},
        {"concentration": float("nan")},
        {"noise_prior": 0},
    ],
)
def test_bad_settings_are_named(option):
    with pytest.raises(InputError, match=f"{next(iter(option))}: expected"):
        fit_hmm(SMALL.sequences, **option)


def test_data_frames_must_agree_on_their_columns():
    first, second = (pd.DataFrame(x).add_prefix("c") for x in SMALL.sequences)
    with pytest.raises(InputError, match=r"Sequence 1: expected the columns \['c0', 'c1'"):
        fit_hmm([first, second.add_suffix("x")])
    swapped = fit_hmm([first, second[second.columns[::-1]]], restarts=1)
    assert torch.equal(swapped.means, fit_hmm([first, second], restarts=1).means)


def test_models_of_wildly_different_origins_are_refused():
    models = [fit_hmm(SMALL.sequences[0] + shift, restarts=1) for shift in (0, 1e12)]
    with pytest.raises(InputError, match="same units and origin"):
        fuse_models(models)
