import pickle
import warnings

import numpy as np
import pytest
from scipy.sparse import coo_matrix
from sklearn.base import clone
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline

from torch_spahm import ConvergenceWarning, InputError, UnmatchedWarning, topics

BARS = np.vstack([np.kron(np.eye(5), np.ones(5)), np.kron(np.ones(5), np.eye(5))]) / 5


def documents(count, seed=0, held=range(10)):
    random = np.random.default_rng(seed)
    return random.multinomial(100, random.dirichlet([0.1] * len(held), count) @ BARS[held])


def distances(model, truth=BARS):
    """Each bar's total variation from its nearest topic."""
    found = model.components_ / model.components_.sum(1, keepdims=True)
    return np.abs(truth[:, None] - found).sum(2).min(1) / 2


@pytest.mark.parametrize("start", [1, 10, 40])
def test_any_start_finds_the_bars(start):
    model = topics.HDP(start).fit(documents(300))
    assert model.n_components_ in (10, 11)
    assert distances(model).max() < 0.1


def test_transform_gives_a_documents_shares_and_an_empty_ones_prior():
    model = topics.HDP().fit(np.vstack([documents(300), np.zeros(25)]))
    pure, empty = model.transform([500 * BARS[3], np.zeros(25)])
    assert pure.max() > 0.95
    assert set(np.argsort(-model.components_[pure.argmax()])[:5]) == set(BARS[3].nonzero()[0])
    assert empty == pytest.approx(model.components_.sum(1) / model.components_.sum(), abs=1e-3)


def test_one_topic_scores_as_its_word_frequencies():
    model = topics.HDP().fit(np.full((20, 25), 4))
    assert model.n_components_ == 1
    assert model.score(documents(50)) == pytest.approx(-np.log(25))
    assert topics.HDP().fit(documents(300)).score(documents(50, 1)) > 0.3 - np.log(25)


def test_a_stream_gains_the_topics_that_come_later_in_bounded_memory():
    def batch(seed, count):
        random = np.random.default_rng(seed)
        return random.multinomial(100, random.dirichlet([0.1] * count, 250) @ themes[:count])

    themes = np.kron(np.eye(6), np.ones(20)) / 20
    model, sizes = topics.HDP().partial_fit(batch(0, 3)), []
    assert model.n_components_ == 3
    for seed in range(1, 81):
        sizes.append(len(pickle.dumps(model.partial_fit(batch(seed, 6)))))
    assert model.n_components_ == 6
    assert distances(model, themes).max() < 0.1
    assert max(sizes[40:]) < 1.2 * max(sizes[:16])


def test_a_stream_that_its_topics_cannot_explain_does_not_merge_them_away():
    model = topics.HDP().partial_fit(documents(250, held=range(5)))
    for seed in range(1, 17):
        model.partial_fit(documents(250, seed))
    assert distances(model)[:5].max() < 0.1


def test_topics_that_a_stream_has_left_behind_are_kept():
    random, themes = np.random.default_rng(0), np.kron(np.eye(6), np.ones(20)) / 20
    model = topics.HDP().fit(random.multinomial(100, random.dirichlet([0.1] * 6, 300) @ themes))
    for _ in range(8):
        model.partial_fit(random.multinomial(100, random.dirichlet([0.1] * 2, 250) @ themes[:2]))
    assert distances(model, themes).max() < 0.1


@pytest.mark.parametrize("length", [150, 220])
def test_a_stream_may_start_with_single_documents(length):
    model = topics.HDP()
    for document in documents(length):
        model.partial_fit([document])
    assert distances(model).max() < 0.15


def test_a_refused_refit_leaves_the_model_as_it_was():
    model = topics.HDP().fit(documents(20))
    with pytest.raises(InputError, match="every count is 0"):
        model.fit(np.zeros((2, 30)))
    assert len(model.transform(documents(3))) == 3


def test_the_seed_fixes_the_result_whatever_the_matrix():
    counts = documents(60)
    first = topics.HDP(3).fit(counts)
    second = clone(first).fit(coo_matrix(counts.astype(np.float32)))
    assert (first.components_ == pickle.loads(pickle.dumps(second)).components_).all()


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        (np.zeros((0, 4)), "0 sample"),
        (np.zeros((3, 4)), "every count is 0"),
        ([[1, 2], [3, -1]], "Document 1, word 1"),
        ([[1, 0.5]], "TF-IDF"),
        ([[1, np.nan]], "NaN"),
        (["some text"], "CountVectorizer"),
        ([[1e9]], "over the limit"),
    ],
)
def test_bad_counts_are_refused(counts, cause, method):
    with pytest.raises(InputError, match=cause):
        getattr(topics.HDP(), method)(counts)


def test_bad_use_is_refused_and_a_cut_search_warns():
    with pytest.raises(NotFittedError):
        topics.HDP().transform([[1]])
    with pytest.raises(InputError, match="alpha"):
        topics.HDP(alpha=0).fit([[1]])
    with pytest.raises(InputError, match="model's 1 words"):
        topics.HDP(5).fit([[1]]).transform([[1, 2]])
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        topics.HDP(max_iter=1).fit(documents(100))


@pytest.mark.parametrize("prior", [{"alpha": 1e-50}, {"alpha": 1e50}, {"topic_word_prior": 1e-50}])
def test_priors_beyond_single_precision_are_refused(prior):
    with pytest.raises(InputError, match="from 1e-10 to 1e"):
        topics.HDP(**prior).fit(documents(10))


def test_the_second_search_of_a_stream_has_the_same_limit(monkeypatch):
    monkeypatch.setattr("torch_spahm.topics._hdp.estimator.MAX_TOKENS", 5000)
    model = topics.HDP().partial_fit(documents(5))
    with pytest.raises(InputError, match="smaller minibatches"):
        model.partial_fit(documents(200))


def test_hdp_and_lda_models_fuse_and_refinement_helps():
    data = [documents(80, j, held) for j, held in enumerate([range(6), range(3, 10), range(4)])]
    lda = LatentDirichletAllocation(4, doc_topic_prior=0.1, max_iter=3, random_state=0)
    models = [topics.HDP().fit(data[0]), topics.HDP().fit(data[1]), lda.fit(data[2])]
    matched, refined = (topics.fuse_models(models, data=own).model for own in (None, data))
    assert distances(refined).max() < 0.12
    assert refined.perplexity(documents(200, 9)) < matched.perplexity(documents(200, 9))


def test_topics_that_share_only_their_common_words_are_not_matched():
    random, models = np.random.default_rng(0), []
    common = random.dirichlet(np.full(400, 0.5))
    themes = 0.8 * common + 0.2 * np.kron(np.eye(8), np.ones(50)) / 50
    for j in range(4):
        model = topics.HDP().fit(np.ones((1, 400)))
        own = themes[[2 * j, 2 * j + 1, (2 * j + 2) % 8]] * random.gamma(20, size=(3, 400))
        model.components_ = random.poisson(500 * own) + model.smoothing
        models.append(model)
    assert sorted(topics.fuse_models(models).counts) == [1] * 4 + [2] * 4


def test_refinement_is_the_same_however_the_documents_are_dealt():
    data = documents(200)
    texts = [" ".join(np.repeat([f"w{i}" for i in range(25)], row)) for row in data]
    own = [texts[:100], [text.replace("w24", "") for text in texts[100:]]]
    models = [make_pipeline(CountVectorizer(), topics.HDP()).fit(part) for part in own]
    dealt = topics.fuse_models(models, data=own)
    moved = topics.fuse_models(models, data=[own[0] + own[1][1:], own[1][:1]])
    assert dealt.model.components_ == pytest.approx(moved.model.components_, rel=0.05, abs=3)
    with pytest.raises(InputError, match="needs documents"):
        topics.fuse_models(models, refinement_rounds=1)


def test_documents_are_read_by_name_or_refused():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(documents(20), columns=[f"w{i}" for i in range(25)])
    named, bare = topics.HDP().fit(frame), topics.HDP().fit(frame.to_numpy())
    for model, words in [(named, None), (bare, [frame.columns])]:
        plain, turned = (
            topics.fuse_models([model], vocabularies=words, data=[own]).model.components_
            for own in (frame, frame.iloc[:, ::-1])
        )
        np.testing.assert_allclose(turned, plain)
    piped = make_pipeline(CountVectorizer(), topics.HDP()).fit(["red fox", "red hen"])
    for wrong in ("red fox", piped[0].transform(["red fox"])):
        with pytest.raises(InputError, match=r"Client 0: .* a list of texts"):
            topics.fuse_models([piped], data=[wrong])


def test_a_client_of_other_subjects_is_only_suspect_without_vocabularies():
    models = [topics.HDP().fit(np.ones((1, 100))) for _ in range(4)]
    themes = 50 * np.kron(np.eye(10), np.ones(10)) + 0.1
    for model, own in zip(models, [themes[:5]] * 3 + [themes[5:]], strict=True):
        model.components_ = own
    with pytest.warns(UnmatchedWarning, match=r"\[3\] share no topic") as caught:
        topics.fuse_models(models)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        topics.fuse_models(models, vocabularies=[[f"w{i}" for i in range(100)]] * 4)
