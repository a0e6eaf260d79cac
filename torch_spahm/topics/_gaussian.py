"""Gaussian topics: points in the space of word vectors, ready for `torch_spahm.fuse`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from sklearn.cluster import KMeans

from torch_spahm._checks import require_count
from torch_spahm._inputs import read_atoms
from torch_spahm.errors import InputError
from torch_spahm.topics._words import count_words, stack_vectors


def fit_gaussian_topics(
    words: Iterable[str], vectors: Mapping[str, Any], num_topics: int = 25, *, seed: int = 0
) -> np.ndarray:
    """Cluster the vectors of a text's words by k-means, each as often as the word occurs.

    Args:
        words: The text. Words without a vector are passed over.
        vectors: Each word's vector, (D,).
        num_topics: k. A text with fewer distinct vectors gets one topic for each, or none.
        seed: Seeds k-means.

    Returns:
        The topics, (k, D).
    """
    require_count(num_topics, "num_topics")
    require_count(seed, "seed", least=0)
    counts = count_words(words)
    present = sorted(word for word in counts if word in vectors)
    if not present:
        return stack_vectors(vectors, list(vectors)[:1])[:0]
    points, rows = np.unique(stack_vectors(vectors, present), axis=0, return_inverse=True)
    if len(points) <= num_topics:
        return points
    weights = np.bincount(rows, [counts[word] for word in present])
    model = KMeans(num_topics, n_init=3, random_state=seed)
    return model.fit(points, sample_weight=weights).cluster_centers_


def nearest_words(topics: Any, vectors: Mapping[str, Any], count: int = 20) -> list[list[str]]:
    """Return the `count` words nearest to each of the topics, (L, D), the nearest first."""
    require_count(count, "count")
    words, centres = list(vectors), read_atoms(topics, "topics").to("cpu", torch.float64)
    table = torch.from_numpy(stack_vectors(vectors, words))
    if len(centres) and centres.shape[1] != table.shape[1]:
        raise InputError(
            f"topics: expected the vectors' width, {table.shape[1]}, got {centres.shape[1]}."
        )
    nearest = []
    for part in centres.split(256) if len(centres) else ():
        nearest += torch.cdist(part, table).topk(min(count, len(words)), largest=False)[1].tolist()
    return [[words[row] for row in rows] for rows in nearest]
