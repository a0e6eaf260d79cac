"""Each book fits an HDP, and their topics are fused and refined."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from rich.progress import Progress
from scipy.sparse import vstack

from torch_spahm.experiments._study import Repetition, Summary, run_study, track
from torch_spahm.experiments.topics import _report as report
from torch_spahm.experiments.topics._coherence import uci_coherence
from torch_spahm.experiments.topics._passages import Passages
from torch_spahm.plots import Figure
from torch_spahm.topics import HDP, FusedLDA, fuse_models
from torch_spahm.topics._documents import completion_score, expect

HDP_METHODS = ("spahm", "unrefined", "pooled")

_MODEL_FILE = "topics.safetensors"
_LEAST_HELD_OUT = 50  # cells of the test passages
_SOURCES = 3


def run_hdp_topics(
    passages: Passages,
    methods: Sequence[str],
    *,
    topic: str | None,
    seed: int,
    repeats: int,
    out: Path,
    progress: Progress,
) -> tuple[Summary, list[report.RefinedTopic]]:
    """Run the study. Return its scores, and the first repetition's topics, whose model it saves.

    Args:
        topic: The one to draw: its number, or a word of it. By default the most shared.
    """
    report.require_topic(topic, passages.vocabulary)
    vocabularies = [passages.vocabulary] * len(passages.names)
    found: list[list[report.RefinedTopic]] = []

    def run_once(own_seed: int) -> Repetition:
        started, hdp = time.perf_counter(), partial(HDP, random_state=own_seed, verbose=False)
        books = track(passages.train, "Fitting each book's topics", progress)
        local = [hdp().fit(counts) for counts in books]
        training = time.perf_counter() - started
        task = progress.add_task("Fusing and refining the topics", total=None)
        fused = fuse_models(local, vocabularies=vocabularies, data=passages.train, seed=own_seed)
        progress.remove_task(task)
        shared = {"spahm": time.perf_counter() - started, "unrefined": training}

        scores = {}
        for method in track(methods, "Scoring the methods", progress):
            started, model = time.perf_counter(), fused.model
            if method == "unrefined":
                model = fuse_models(local, vocabularies=vocabularies, seed=own_seed).model
            elif method == "pooled":
                model = hdp().fit(vstack(passages.train))
            seconds = time.perf_counter() - started + shared.get(method, 0)
            scores[method] = {**_score(model.components_, passages), "seconds": seconds}
        if not found:
            fused.save(out / _MODEL_FILE)
        found.append(_describe(fused, passages))
        return Repetition(
            scores,
            {"topics": [each._asdict() for each in found[-1]]},
            {"topic.png": lambda: _draw(_choose(topic, fused), fused, local, passages)},
        )

    settings = {**passages.source, "methods": list(methods)}
    summary = run_study(
        "topics", run_once, settings, seed=seed, repeats=repeats, out=out, progress=progress
    )
    return replace(summary, files=[*summary.files, out / _MODEL_FILE]), found[0]


def _describe(fused: FusedLDA, passages: Passages) -> list[report.RefinedTopic]:
    """Refinement can carry a topic away from the books that it was matched in, so name both."""
    weights, names = fused.model.components_, passages.names
    topics = weights / weights.sum(1, keepdims=True)
    prior = np.full(len(topics), fused.model.doc_topic_prior_)
    tokens = np.array([expect(counts, topics, prior)[0].sum(0) for counts in passages.train])
    matched = report.describe(fused.top_words(report.TOP_WORDS), names, fused.assignments)
    return [
        report.RefinedTopic(*topic, {names[j]: float(own[j]) for j in np.argsort(-own)[:_SOURCES]})
        for topic, own in zip(matched, (tokens / tokens.sum(0)).T, strict=True)
    ]


def _score(weights: np.ndarray, passages: Passages) -> dict[str, float]:
    words = [_top_words(own, passages, report.TOP_WORDS) for own in weights]
    scores = {"coherence": uci_coherence(words, passages.texts).mean(), "num_topics": len(words)}
    if (test := vstack(passages.test, "csr")).nnz >= _LEAST_HELD_OUT:
        scores["log_likelihood"] = completion_score(test, weights)
    return scores


def _top_words(weights: np.ndarray, passages: Passages, count: int) -> list[str]:
    return [passages.vocabulary[column] for column in np.argsort(-weights, kind="stable")[:count]]


def _choose(topic: str | None, fused: FusedLDA) -> int:
    if topic is None or topic.isdecimal():
        return report.topic_number(topic, len(fused.counts))
    return int(fused.model.components_[:, fused.vocabulary.index(topic.lower())].argmax())


def _draw(number: int, fused: FusedLDA, local: list[HDP], passages: Passages) -> Figure:
    centre, copies = fused.model.components_[number], {}
    labels = map(report.label, passages.names, passages.titles)
    for label, model, rows in zip(labels, local, fused.assignments, strict=True):
        for own in model.components_[rows == number]:
            copies[label] = own / own.sum()
    books = sorted(copies, key=lambda book: -np.sqrt(copies[book] * centre).sum())
    words = {book: _top_words(copies[book], passages, report.WORDS_DRAWN) for book in books}
    return report.draw(number, _top_words(centre, passages, report.WORDS_DRAWN), words, len(local))
