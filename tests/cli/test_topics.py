import json

import numpy as np
import pytest

from tests.topics import shelf
from torch_spahm.topics import FusedLDA

ARGUMENTS = ("topics", "--data", "books", "--vectors", "vectors.txt", "--local-topics", 2)


@pytest.fixture
def books(tmp_path):
    shelf.write(tmp_path / "books", tmp_path / "vectors.txt")
    return tmp_path / "books"


@pytest.mark.filterwarnings("always")
def test_the_study_names_each_topic_and_its_books(cli, books, tmp_path):
    (books / "blank.txt").touch()
    (books / "foreign.txt").write_text("sans aucun vecteur")
    status, out, err = cli(*ARGUMENTS, "--topic", "Seaa", "--repeats", 2, "--out", "out")
    assert status == 0
    assert "blank is empty" in err
    assert "foreign has no word in the vocabulary" in err
    assert "Topic 0: war" in out
    assert "in 4 books: 0, 1, 3, 4" in out
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert list(results["methods"]) == ["spahm", "kmeans-matching", "kmeans-pooled"]
    for scores in results["methods"].values():
        assert scores["num_topics"] == 3
        assert f"{scores['coherence']:.2f}" in out
    for topic in results["repetitions"][0]["topics"]:
        theme = topic["words"][0][:-1]
        assert sorted(topic["words"][:8]) == shelf.THEMES[theme]
        assert topic["books"] == [str(j) for j, held in enumerate(shelf.HOLDINGS) if theme in held]
    assert (tmp_path / "out/topic.png").stat().st_size > 5000


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--topic", "zebra"), "a word of the vocabulary, got 'zebra'"),
        (("--topic", 3), "a number below 3"),
        (("--vectors", "absent.txt"), "Expected a file at absent.txt"),
        (("--data", "vectors.txt"), "Expected a folder of books"),
        (("--methods", "lda"), "Expected methods among"),
    ],
)
def test_a_mistake_ends_in_one_line(cli, books, more, message):
    status, _, err = cli(*ARGUMENTS, *more)
    assert status == 1
    assert message in err.splitlines()[-1]


@pytest.mark.filterwarnings("always")
def test_without_vectors_each_book_finds_its_own_number_of_topics(cli, tmp_path):
    (tmp_path / "books").mkdir()
    (tmp_path / "books/blank.txt").touch()
    random = np.random.default_rng(0)
    for number, held in enumerate(shelf.HOLDINGS):
        chapters = [" the ".join(random.choice(shelf.THEMES[theme], 1000)) for theme in held]
        (tmp_path / f"books/{number}.txt").write_text("\n".join(chapters))
    status, out, err = cli("topics", "--data", "books", "--topic", "Seaa", "--methods", "all")
    assert status == 0
    assert "blank is empty" in err
    assert "in 4 books: 0, 1, 3, 4" in out
    folder = tmp_path / "results/topics"
    results = json.loads((folder / "results.json").read_text())
    assert list(results["methods"]) == ["spahm", "unrefined", "pooled"]
    for scores in results["methods"].values():
        assert scores["num_topics"] == 3
        assert scores["log_likelihood"] == pytest.approx(-np.log(8), abs=0.15)
    assert out.count("once refined, come from: ") == 3
    for topic in results["repetitions"][0]["topics"]:
        assert set(topic["sources"]) <= set(topic["books"])
        even = 1 / len(topic["books"])
        assert [*topic["sources"].values()] == pytest.approx([even] * 3, abs=0.05)
    found = FusedLDA.load(folder / "topics.safetensors").top_words(8)
    assert sorted(map(sorted, found)) == sorted(shelf.THEMES.values())
    assert (folder / "topic.png").stat().st_size > 5000


def test_without_vectors_short_books_are_not_scored_and_mistakes_are_named(cli, books):
    status, out, _ = cli("topics", "--data", "books")
    assert status == 0
    assert "likelihood" not in out
    assert "--local-topics is for Gaussian" in cli(*ARGUMENTS[:3], *ARGUMENTS[5:]).err
    assert "--no-unit-length is for Gaussian" in cli(*ARGUMENTS[:3], "--no-unit-length").err
    for book in books.iterdir():
        book.write_text("of the 123")
    assert "at least 2 distinct words" in cli("topics", "--data", "books").err


@pytest.mark.slow
def test_the_books_topics_are_coherent_with_unit_length_vectors(cli, real_data, tmp_path):
    folder = real_data / "gutenberg"
    vectors = folder / "glove.6B.50d.books.txt.gz"
    status, out, _ = cli("topics", "--data", folder, "--vectors", vectors, "--methods", "spahm")
    assert status == 0
    assert out.startswith("40 books")
    results = json.loads((tmp_path / "results/topics/results.json").read_text())
    assert results["methods"]["spahm"]["coherence"] >= -6.6  # measured: -6.20 ± 0.13
