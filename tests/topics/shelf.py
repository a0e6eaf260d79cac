"""Made-up books on three themes, and vectors in which each theme's words lie together."""

import numpy as np

THEMES = {theme: [theme + letter for letter in "abcdefgh"] for theme in ("star", "war", "sea")}
HOLDINGS = [("star", "war"), ("war", "sea"), ("sea", "star"), ("war", "star"), ("sea", "war")]


def vectors():
    rng = np.random.default_rng(0)
    return {
        word: 3 * np.eye(5)[axis] + 0.2 * rng.normal(size=5)
        for axis, words in enumerate(THEMES.values())
        for word in words
    }


def books():
    rng = np.random.default_rng(0)
    return [
        " the Unknown ".join(" ".join(rng.choice(THEMES[theme], 60)) for theme in held)
        for held in HOLDINGS
    ]


def write(folder, vectors_file):
    folder.mkdir()
    for number, text in enumerate(books()):
        (folder / f"{number}.txt").write_text(f"Title: Tale of $\\x$ {number}\n{text}")
    lines = [" ".join(map(str, [word, *vector])) for word, vector in vectors().items()]
    vectors_file.write_text("\n".join(lines))
