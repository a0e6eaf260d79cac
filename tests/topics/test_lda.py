import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import digamma
from sklearn.decomposition import LatentDirichletAllocation

from torch_spahm.aggregation import MATCH
from torch_spahm.errors import InputError
from torch_spahm.families import DirichletMultinomial
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate
from torch_spahm.topics import FusedLDA, LDAAggregator, LDAClient, fuse_models

TUTORIAL = Path(__file__).parents[2] / "examples/federated_bars.py"
THEMES = [
    ["sun", "moon", "star", "orbit"],
    ["army", "gun", "war", "trench"],
    ["ship", "sail", "sea", "port"],
    ["café", "bread", "soup", "wine"],
]


def model_of(counts):
    """An LDA model whose topics hold exactly these word counts."""
    model = LatentDirichletAllocation(len(counts), topic_word_prior=0.1, max_iter=1, random_state=0)
    model.fit(np.ones((1, counts.shape[1]))).components_ = counts + 0.1
    return model


def themed(held, seed):
    """Return a model with a topic for each of these themes, and its shuffled vocabulary."""
    rng = np.random.default_rng(seed)
    words = rng.permutation([word for theme in held for word in THEMES[theme]]).tolist()
    rates = [[200 * (word in THEMES[theme]) for word in words] for theme in held]
    return model_of(rng.poisson(rates)), words


HOLDINGS = [(0, 1), (2, 1, 0), (3, 2)]
MODELS, VOCABULARIES = zip(*(themed(held, j) for j, held in enumerate(HOLDINGS)), strict=True)


def test_topics_are_matched_by_word_and_their_counts_add(device):
    fused = fuse_models(MODELS, vocabularies=VOCABULARIES, device=device)
    assert fused.vocabulary == sorted(word for theme in THEMES for word in theme)
    assert fused.counts.tolist() == [2, 2, 2, 1]
    expected = np.full((4, 16), 0.1)
    for model, words, held, rows in zip(
        MODELS, VOCABULARIES, HOLDINGS, fused.assignments, strict=True
    ):
        assert [set(fused.top_words(4)[row]) for row in rows] == [set(THEMES[t]) for t in held]
        expected[np.ix_(rows, list(map(fused.vocabulary.index, words)))] += model.components_ - 0.1
    np.testing.assert_allclose(fused.model.components_, expected)


def test_a_model_fused_alone_works_as_it_did():
    x = np.random.default_rng(0).poisson(np.eye(3).repeat(4, 1).repeat(9, 0) * 5 + 0.1)
    model = LatentDirichletAllocation(3, random_state=0).fit(x)
    fused = fuse_models([model])
    again = pickle.loads(pickle.dumps(fused.model))
    assert fused.vocabulary == list(map(str, range(12)))
    np.testing.assert_allclose(
        again.transform(x)[:, fused.assignments[0]], model.transform(x), 1e-3
    )
    assert again.perplexity(x) == pytest.approx(model.perplexity(x), rel=1e-4)
    weights = again.components_
    expected = digamma(weights) - digamma(weights.sum(1))[:, None]
    np.testing.assert_allclose(np.log(again.exp_dirichlet_component_), expected)
    assert np.isfinite(again.partial_fit(x).score(x))


def test_a_vocabulary_may_be_a_mapping_and_a_common_one_keeps_its_order():
    words = VOCABULARIES[0]
    mapping = dict(sorted((word, column) for column, word in enumerate(words)))
    fused = fuse_models([MODELS[0]] * 2, vocabularies=[words, mapping])
    assert fused.vocabulary == words
    assert fused.counts.tolist() == [2, 2]


def test_clients_with_nothing_in_common_share_nothing():
    models, vocabularies = zip(themed((0, 1), 0), themed((2, 3), 1), strict=True)
    assert fuse_models(models, vocabularies=vocabularies).counts.tolist() == [1] * 4


@pytest.mark.parametrize("shared", [True, False])
def test_topics_over_a_large_vocabulary(shared):
    rng = np.random.default_rng(0)
    zipf = 1 / np.arange(1, 1501)
    truth = rng.dirichlet(300 * zipf / zipf.sum(), size=12)
    held = [rng.choice(6, 4, replace=False) if shared else 4 * j + np.arange(4) for j in range(3)]
    models = [model_of(rng.multinomial(1000, truth[own])) for own in held]
    pairs = set(
        zip(np.concatenate(held), np.concatenate(fuse_models(models).assignments), strict=True)
    )
    assert len(pairs) == len({true for true, _ in pairs}) == len({found for _, found in pairs})


def test_a_topic_without_words_is_dropped():
    model = model_of(np.array([[50.0, 0, 0], [0, 0, 0], [0, 30, 30]]))
    fused = fuse_models([model, model])
    assert fused.counts.tolist() == [2, 2]
    assert [rows[1] for rows in fused.assignments] == [-1, -1]


def test_a_given_family_is_used():
    family = DirichletMultinomial(concentration=1.0, draws=1e7)
    assert fuse_models(MODELS, vocabularies=VOCABULARIES, family=family).counts.tolist() == [1] * 7


def test_flower_gives_what_plain_python_gives():
    received = {}

    def train(context, shared):
        index = context.node_config["partition-id"]
        return LDAClient(MODELS[index], VOCABULARIES[index])

    def receive(context, shared):
        received[context.node_config["partition-id"]] = shared

    strategy = SPAHMStrategy(min_available_nodes=3, aggregator=LDAAggregator())
    result = simulate(strategy, client_app(train, receive=receive), 3, num_rounds=3)
    expected = fuse_models(MODELS, vocabularies=VOCABULARIES)
    for arrays in (result.arrays, received[0]):
        fused = FusedLDA.from_arrays(arrays)
        assert fused.vocabulary == expected.vocabulary
        np.testing.assert_allclose(fused.model.components_, expected.model.components_)
    for index, rows in enumerate(expected.assignments):
        assert received[index]["assignment"].tolist() == rows.tolist()


def test_a_late_client_is_told_which_words_are_left_out():
    early, late = LDAClient(MODELS[0], VOCABULARIES[0]), LDAClient(MODELS[1], VOCABULARIES[1])
    aggregator = LDAAggregator()
    state = aggregator.aggregate("vocabulary", {}, [early.reply("vocabulary", {})]).state
    with pytest.raises(InputError, match="second round"):
        FusedLDA.from_arrays(state)
    with pytest.warns(UserWarning, match="4 of this model's 12 words"):
        reply = late.reply(MATCH, state)
    assert (reply["atoms"].sum(1) > 0).tolist() == [False, True, True]
    for spoiled, message in [
        ({"atoms": -reply["atoms"]}, "a negative one"),
        ({"atoms": reply["atoms"][:, 1:]}, "atoms: expected shape"),
        ({"atoms": 0 * reply["atoms"]}, "a topic that holds words"),
        ({"priors": torch.ones(3)}, "priors: expected shape"),
    ]:
        with pytest.raises(InputError, match=message):
            aggregator.check(MATCH, state, {**reply, **spoiled})


@pytest.mark.parametrize(
    ("second", "vocabularies", "message"),
    [
        (MODELS[1], None, "Client 1: expected 8 columns and no vocabulary.*got 12"),
        (MODELS[1], [VOCABULARIES[0], None], "Client 1: expected a vocabulary"),
        (MODELS[1], [VOCABULARIES[0]] * 2, "Client 1: vocabulary: expected the model's 12 words"),
        (MODELS[0], [VOCABULARIES[0], ["sun"] * 8], "Client 1: .*got 'sun' 8 times"),
        (MODELS[0], [VOCABULARIES[0], set(VOCABULARIES[0])], "Client 1: .*got set"),
        (MODELS[0], [VOCABULARIES[0], {"sun": 3}], "Client 1: .*to the columns"),
        (MODELS[0], VOCABULARIES[0], "vocabularies: expected one for each of 2 models"),
        (LatentDirichletAllocation(), None, "Client 1: Expected a fitted"),
        (np.ones((2, 8)), None, "Client 1: Expected an HDP or a LatentDirichletAllocation"),
        (model_of(np.full((2, 8), np.nan)), None, "Client 1: atoms: expected finite"),
    ],
)
def test_bad_input_names_the_client_and_the_cause(second, vocabularies, message):
    with pytest.raises(InputError, match=message):
        fuse_models([MODELS[0], second], vocabularies=vocabularies)


def test_the_tutorial_recovers_all_ten_bars(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [TUTORIAL.name, "--out", str(tmp_path)])
    runpy.run_path(str(TUTORIAL), run_name="__main__")
    held = dict(line.split("   held by ") for line in capsys.readouterr().out.splitlines()[:-3])
    rows = [" ".join(row + column for column in "12345") for row in "abcde"]
    columns = [" ".join(row + column for row in "abcde") for column in "12345"]
    assert held.keys() == {*rows, *columns}
    assert sum(map(int, held.values())) == 24
    assert (tmp_path / "bars.png").exists()


def test_a_series_may_map_words_to_columns_or_list_them():
    words = VOCABULARIES[0]
    for series in (pd.Series(words), pd.Series(range(len(words)), words).sort_index()):
        assert fuse_models(MODELS[:1], vocabularies=[series]).vocabulary == words


def test_an_unknown_device_is_named():
    with pytest.raises(InputError, match="got 'gpu'"):
        fuse_models(MODELS, vocabularies=VOCABULARIES, device="gpu")


def test_a_clients_predictor_reads_its_own_columns_as_the_fused_model_reads_all():
    fused = fuse_models(MODELS, vocabularies=VOCABULARIES)
    words = VOCABULARIES[0]
    assert len(words) < len(fused.vocabulary)
    own = np.random.default_rng(0).poisson(2, (5, len(words)))
    padded = np.zeros((5, len(fused.vocabulary)))
    padded[:, [fused.vocabulary.index(word) for word in words]] = own
    predictor = LDAClient(MODELS[0], words).predictor(fused.to_arrays())
    np.testing.assert_allclose(predictor.transform(own), fused.model.transform(padded))


def test_a_vocabulary_may_map_columns_to_words_as_gensims_does():
    fused = fuse_models(MODELS, vocabularies=[dict(enumerate(own)) for own in VOCABULARIES])
    assert fused.top_words(4) == fuse_models(MODELS, vocabularies=VOCABULARIES).top_words(4)


@pytest.mark.parametrize("method", ["batch", "online"])
def test_documents_of_another_model_or_vocabulary_are_refused(method):
    rng = np.random.default_rng(0)
    data = [rng.multinomial(40, own, 60) for own in rng.dirichlet(np.full(80, 0.3), 2)]
    lda = {"learning_method": method, "max_iter": 3, "random_state": 0}
    models = [LatentDirichletAllocation(2, **lda).fit(own) for own in data]
    for right in (data, [own[::3] for own in data]):
        LDAClient(models[0], documents=right[0])
    for wrong in (data[::-1], [data[0][:, ::-1], data[1]]):
        with pytest.raises(InputError, match="Client 0: Expected the documents that this model"):
            fuse_models(models, data=wrong)
