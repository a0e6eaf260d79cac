import numpy as np
import pytest
from scipy import stats
from skimage import data
from skimage.metrics import variation_of_information
from sklearn.metrics import rand_score

from tests.segments.pictures import agreement, scene
from torch_spahm.segments._decision import BIT, expected_agreement
from torch_spahm.segments._image import read
from torch_spahm.segments._likelihood import Appearance
from torch_spahm.segments._mean_field import mean_field
from torch_spahm.segments._model import Model, Settings, compact
from torch_spahm.segments._search import Moves, State, search
from torch_spahm.segments._superpixels import superpixels


@pytest.fixture(scope="module")
def model():
    return Model(superpixels(read(scene()[0])[0]), Settings())


@pytest.fixture(scope="module")
def truth(model):
    labels = np.zeros(model.parts.index.max() + 1, int)
    labels[model.parts.index] = scene()[1]
    return labels


def test_the_likelihood_is_a_chain_of_dirichlet_multinomial_predictions():
    counts = np.random.default_rng(0).multinomial(10, [0.5, 0.3, 0.2], 6)
    labels, expected = np.array([0, 1, 0, 2, 1, 0]), 0.0
    for n, own in enumerate(counts):
        posterior = 4 * counts.sum(0) / counts.sum() + counts[:n][labels[:n] == labels[n]].sum(0)
        expected += stats.dirichlet_multinomial.logpmf(own, posterior, 10)
    appearance = Appearance([counts / 10], [10], strength=4, power=0.5)
    assert appearance.log_likelihood(labels) == pytest.approx(expected / 2)
    merged = appearance.log_likelihood(labels.clip(max=1))
    assert appearance.merge_gains(labels, 2)[1] == pytest.approx(merged - expected / 2)


def test_correlation_is_lower_across_an_edge(model, truth):
    correlations = np.prod(model.prior.loadings[model.parts.pairs], axis=0).sum(1)
    within = np.equal(*truth[model.parts.pairs])
    assert np.median(correlations[within]) > 0.9
    assert np.median(correlations[~within]) < 0.5


@pytest.mark.parametrize("start", ["one layer", "random", "confetti"])
def test_the_search_finds_the_scene_from_any_start(model, truth, start):
    random = np.random.default_rng(0)
    labels = {
        "one layer": np.zeros_like(truth),
        "random": model.random_start(random),
        "confetti": random.integers(8, size=len(truth)),
    }[start]
    assert agreement(search(model, labels, random), truth) > 0.98


@pytest.mark.parametrize("move", ["shift", "merge", "split"])
def test_each_move_mends_its_own_kind_of_fault(model, truth, move):
    rank = np.arange(len(truth))
    labels = {
        "shift": np.where(rank % 40 == 0, (truth + 1) % 4, truth),
        "merge": np.where((truth == 0) & (rank % 2 == 0), 4, truth),
        "split": truth.clip(max=2),
    }[move]
    moves = Moves(model, np.random.default_rng(0))
    mended = getattr(moves, move)(State(labels, model.log_joint(labels)))
    assert agreement(mended.labels, truth) > 0.99
    assert mended.log_joint == pytest.approx(model.log_joint(mended.labels))


def test_reordering_changes_only_the_depths(model, truth):
    orders = [compact(np.roll(np.arange(4), k)[truth]) for k in range(4)]
    worst = min((State(each, model.log_joint(each)) for each in orders), key=lambda s: s.log_joint)
    better = Moves(model, np.random.default_rng(0)).reorder(worst)
    assert better.log_joint > worst.log_joint
    assert agreement(better.labels, truth) == 1


def test_mean_field_mends_stray_superpixels(model, truth):
    labels = np.where(np.arange(len(truth)) % 40 == 0, (truth + 1) % 4, truth)
    assert agreement(mean_field(model, labels), truth) > 0.99


def test_the_searchs_worst_start_beats_mean_fields_best_on_a_photograph():
    model = Model(superpixels(read(data.rocket()[::4, ::4])[0]), Settings())
    randoms = [np.random.default_rng(seed) for seed in range(2)]
    starts = [model.random_start(random) for random in randoms]
    searched = [model.log_joint(search(model, *pair)) for pair in zip(starts, randoms, strict=True)]
    assert min(searched) > max(model.log_joint(mean_field(model, start)) for start in starts)


def test_expected_agreement_with_one_sure_person_is_their_score_less_a_constant():
    person, *ours = np.random.default_rng(0).integers(4, size=(4, 300))
    ours, together = [person, ours[0], ours[1] // 2, ours[2] * 0], person == person[:, None]
    gaps = [
        expected_agreement(own, together, np.full(300, 1 / 300))
        - (rand_score(person, own) * 299 / 300 - BIT * variation_of_information(person, own).sum())
        for own in ours
    ]
    assert np.ptp(gaps) < 1e-9
