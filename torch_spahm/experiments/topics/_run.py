"""Fitting, fusing and scoring the topics."""

import time
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from rich.progress import Progress
from sklearn.cluster import KMeans

from torch_spahm.experiments._study import Repetition, Summary, run_study, track
from torch_spahm.experiments.topics import _report as report
from torch_spahm.experiments.topics._coherence import uci_coherence
from torch_spahm.experiments.topics._corpus import Corpus
from torch_spahm.fusion import Fusion, fuse
from torch_spahm.plots import Figure
from torch_spahm.topics import fit_gaussian_topics, nearest_words

METHODS = ("spahm", "kmeans-matching", "kmeans-pooled")


def run_topics(
    corpus: Corpus,
    methods: Sequence[str],
    *,
    local_topics: int,
    topic: str | None,
    seed: int,
    repeats: int,
    out: Path,
    progress: Progress,
) -> tuple[Summary, list[report.Topic]]:
    """Run the study. Return its scores, and the global topics of the first repetition.

    Args:
        topic: The one to draw: its number, or a word near it. By default the most shared.
    """
    report.require_topic(topic, corpus.vectors)
    found: list[list[report.Topic]] = []

    def run_once(own_seed: int) -> Repetition:
        started = time.perf_counter()
        local = [
            fit_gaussian_topics(text, corpus.vectors, local_topics, seed=own_seed)
            for text in track(corpus.texts, "Fitting each book's topics", progress)
        ]
        training = time.perf_counter() - started
        fusion = fuse(local, seed=own_seed)
        fusing = time.perf_counter() - started - training

        scores = {}
        for method in track(methods, "Scoring the methods", progress):
            started = time.perf_counter()
            atoms = _global_topics(method, corpus, local, fusion, own_seed)
            shared = {"spahm": training + fusing, "kmeans-matching": training}.get(method, 0)
            seconds = time.perf_counter() - started + shared
            top_words = nearest_words(atoms, corpus.vectors, report.TOP_WORDS)
            coherence = float(uci_coherence(top_words, corpus.texts).mean())
            scores[method] = {"coherence": coherence, "num_topics": len(atoms), "seconds": seconds}
        words = nearest_words(fusion.atoms, corpus.vectors, report.TOP_WORDS)
        found.append(report.describe(words, corpus.names, fusion.assignments))
        return Repetition(
            scores,
            {"topics": [each._asdict() for each in found[-1]]},
            {"topic.png": lambda: _draw(_choose(topic, fusion, corpus), fusion, local, corpus)},
        )

    settings = {**corpus.source, "methods": list(methods), "local_topics": local_topics}
    summary = run_study(
        "topics", run_once, settings, seed=seed, repeats=repeats, out=out, progress=progress
    )
    return summary, found[0]


def _global_topics(
    method: str, corpus: Corpus, local: list[np.ndarray], fusion: Fusion, seed: int
) -> np.ndarray:
    """The baselines cannot find the number of topics, so they are given SPAHM's."""
    count = len(fusion.atoms)
    if method == "kmeans-matching":
        return KMeans(count, n_init=10, random_state=seed).fit(np.vstack(local)).cluster_centers_
    if method == "kmeans-pooled":
        return fit_gaussian_topics(chain(*corpus.texts), corpus.vectors, count, seed=seed)
    return fusion.atoms.numpy()


def _choose(topic: str | None, fusion: Fusion, corpus: Corpus) -> int:
    if topic is None or topic.isdecimal():
        return report.topic_number(topic, len(fusion.atoms))
    # The picture is about matching, so a shared topic is preferred. Those come first.
    shared = fusion.atoms[: int((fusion.counts > 1).sum()) or None].numpy()
    return int(np.linalg.norm(shared - corpus.vectors[topic.lower()], axis=1).argmin())


def _draw(number: int, fusion: Fusion, local: list[np.ndarray], corpus: Corpus) -> Figure:
    centre, copies = fusion.atoms[number].numpy(), {}
    for name, title, atoms, rows in zip(
        corpus.names, corpus.titles, local, fusion.assignments, strict=True
    ):
        for atom in atoms[rows.numpy() == number]:
            copies[report.label(name, title)] = atom
    books = sorted(copies, key=lambda book: np.linalg.norm(copies[book] - centre))
    drawn = [centre, *map(copies.get, books)]
    words, *local_words = nearest_words(drawn, corpus.vectors, report.WORDS_DRAWN)
    return report.draw(number, words, dict(zip(books, local_words, strict=True)), len(local))
