import json

import pytest

from tests.topics import shelf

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


@pytest.mark.slow
def test_the_papers_books_reach_the_authors_coherence(cli, real_data, tmp_path):
    folder = real_data / "gutenberg"
    vectors = folder / "glove.6B.50d.books.txt.gz"
    status, out, _ = cli("topics", "--data", folder, "--vectors", vectors, "--methods", "spahm")
    assert status == 0
    assert out.startswith("40 books")
    results = json.loads((tmp_path / "results/topics/results.json").read_text())
    assert results["methods"]["spahm"]["coherence"] >= -6.82
