import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from torch_spahm.errors import InputError
from torch_spahm.hmm import FusedHMM, HMMAggregator, HMMClient, fuse_models
from torch_spahm.hmm._sequences import as_sequences

hmmlearn = pytest.importorskip("hmmlearn.hmm")
variational = pytest.importorskip("hmmlearn.vhmm")

HELD = [[0, 1], [1, 2], [2, 0], [3, 1]]
RATES = np.array([[1.0, 9], [9, 1], [20, 20], [40, 4]])
SYMBOLS = np.kron(np.eye(4), [0.6, 0.4])


def path(states):
    return np.tile(np.repeat(states, 25), 4)


def count_model(kind, states, seed):
    """A model that one step of EM has taken from the truth to its own frames."""
    random = np.random.default_rng(seed)
    model = kind(len(states), n_iter=1, init_params="")
    model.startprob_, model.transmat_ = np.full(2, 0.5), 0.9 * np.eye(2) + 0.05
    if kind is hmmlearn.PoissonHMM:
        frames, model.lambdas_ = random.poisson(RATES[path(states)]), RATES[states]
    else:
        frames = np.array([[random.choice(8, p=SYMBOLS[state])] for state in path(states)])
        model.emissionprob_ = SYMBOLS[states, : frames.max() + 1]
    return model.fit(frames), frames


@pytest.mark.parametrize("kind", [hmmlearn.PoissonHMM, hmmlearn.CategoricalHMM])
def test_count_models_fuse_and_agree_with_hmmlearn(kind, tmp_path):
    models, data = zip(*(count_model(kind, held, j) for j, held in enumerate(HELD)), strict=True)
    fuse_models(models, data=[(x, [150, 50]) for x in data]).save(tmp_path / "fused")
    fused = FusedHMM.load(tmp_path / "fused")
    assert adjusted_rand_score(np.ravel(HELD), np.concatenate(fused.assignments)) == 1
    assert fused.frames.sum() == pytest.approx(800)
    everyone, theirs = np.concatenate(data), fused.to_hmmlearn()
    assert isinstance(theirs, kind)
    assert fused.score(everyone, [200] * 4) == pytest.approx(theirs.score(everyone, [200] * 4))
    assert fused.decode(everyone).tolist() == theirs.predict(everyone).tolist()
    with pytest.raises(InputError, match=r"Frame 0: .* whole number"):
        fused.decode(everyone + 0.5)


def test_kinds_of_emission_do_not_mix():
    kinds = (hmmlearn.PoissonHMM, hmmlearn.CategoricalHMM)
    models = [count_model(kind, [0, 1], 0)[0] for kind in kinds]
    with pytest.raises(InputError, match=r"Client 1: expected poisson .* got categorical"):
        fuse_models(models)
    upload = HMMClient(models[1]).reply("match", {})
    with pytest.raises(InputError, match="sum to 1"):
        HMMAggregator().check("match", {}, upload | {"atoms": 2 * upload["atoms"]})


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_a_variational_model_keeps_its_states(covariance_type):
    frames = 8 * path([0, 1])[:, None] + np.random.default_rng(0).normal(size=(200, 2))
    model = variational.VariationalGaussianHMM(2, covariance_type, n_iter=10, random_state=0)
    fused = fuse_models([model.fit(frames)] * 2)
    assert fused.counts.tolist() == [2, 2]
    assert adjusted_rand_score(path([0, 1]), fused.decode(frames)) == 1
    assert fused.covariances.diagonal(dim1=1, dim2=2).numpy() == pytest.approx(1, abs=0.6)


@pytest.mark.parametrize("lengths", [[4, 2], (4, 2), np.array([4, 2]), np.array([4.0, 2.0])])
@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 2)])
def test_lengths_are_never_frames(shape, lengths):
    assert [len(each) for each in as_sequences((np.ones(shape), lengths))[0]] == [4, 2]


def test_wrong_lengths_are_named():
    with pytest.raises(InputError, match="sum to the 6 frames of X, got a sum of 7"):
        as_sequences((np.ones((6, 1)), [4, 3]))
    model, frames = count_model(hmmlearn.CategoricalHMM, [0, 1], 0)
    with pytest.raises(InputError, match="for each model, got a single pair"):
        fuse_models([model, model], data=(frames, [100, 100]))
