import numpy as np
import pytest

from tests.topics import shelf
from torch_spahm.errors import InputError
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate
from torch_spahm.topics import fit_gaussian_topics, nearest_words, select_vectors, tokenize

LINE = {"one": [1.0, 0], "uno": [1.0, 0], "two": [2.0, 0], "ten": [10.0, 0]}


def test_words_are_runs_of_letters():
    assert tokenize("The _Cafe\u0301's_ 2nd\r\nU-boat.") == ["the", "café", "s", "nd", "u", "boat"]


def test_the_commonest_usable_words_are_selected():
    vectors = {word: [3.0, 4.0] for word in ["the", "ox", "sun", "moon", "star", "unused"]}
    texts = [["the", "the", "ox", "ox", "star", "zzz", "zzz"], ["moon", "sun", "sun"]]
    chosen = select_vectors(texts, vectors, 2)
    assert list(chosen) == ["sun", "moon"]
    assert chosen["sun"].tolist() == [0.6, 0.8]
    assert select_vectors(texts, vectors, stop_words=(), unit_length=False)["the"].tolist() == [
        3,
        4,
    ]


def test_each_word_weighs_as_often_as_it_occurs():
    topics = fit_gaussian_topics(["one", "uno", "one", "two", "ten", "unknown"], LINE, 2)
    assert sorted(topics[:, 0]) == pytest.approx([1.25, 10])


@pytest.mark.parametrize(("words", "count"), [([], 0), (["zzz"], 0), (["one", "uno", "ten"], 2)])
def test_a_short_text_has_fewer_topics(words, count):
    topics = fit_gaussian_topics(words, LINE)
    assert topics.shape == (count, 2)
    assert len(nearest_words(topics, LINE)) == count


def test_nearest_words_come_in_order():
    assert nearest_words([[7, 1], [2.1, 0]], LINE, 1) == [["ten"], ["two"]]
    assert nearest_words([[7, 1]], LINE)[0][:2] == ["ten", "two"]


def test_books_and_an_empty_one_fuse_through_flower():
    texts, vectors = [*map(tokenize, shelf.books()), []], shelf.vectors()
    app = client_app(
        lambda context, _: fit_gaussian_topics(
            texts[context.node_config["partition-id"]], vectors, 2
        )
    )
    result = simulate(SPAHMStrategy(min_available_nodes=6), app, 6)
    found = nearest_words(result.arrays["atoms"].numpy(), vectors, 8)
    assert sorted(map(sorted, found)) == sorted(shelf.THEMES.values())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_gaussian_topics("one two", LINE), "got one string"),
        (lambda: fit_gaussian_topics(["one"], LINE, 0), "num_topics: expected"),
        (lambda: fit_gaussian_topics(["one"], {}), "at least one word vector"),
        (lambda: fit_gaussian_topics(["one", "x"], LINE | {"x": [1]}), r"shape \(2,\) for 'x'"),
        (lambda: fit_gaussian_topics(["x"], {"x": [np.nan]}), "finite numbers for 'x'"),
        (lambda: nearest_words([[1, 2, 3]], LINE), "the vectors' width, 2, got 3"),
        (lambda: select_vectors([["zzz"]], LINE), "words that have a vector"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_vowel_signs_and_soft_hyphens_do_not_cut_words():
    assert tokenize("हिन्दी भाषा, tele\u00adscope") == ["हिन्दी", "भाषा", "telescope"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tokenize(b"one"), "one string, got bytes"),
        (lambda: select_vectors([["one"]], LINE, stop_words="english"), "stop_words: expected"),
        (lambda: fit_gaussian_topics([["one"], ["two"]], LINE), "one flat list of words"),
        (lambda: fit_gaussian_topics(["one"], LINE, seed=-1), "seed: expected"),
    ],
)
def test_ordinary_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
