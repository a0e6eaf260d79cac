"""How well a segmentation agrees with the labels."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix


def relabel(states: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rename the states, one to one, to agree most with `labels`, which count from 0.

    The states that are left over become -1, -2 and so on.
    """
    overlap = contingency_matrix(states, labels)
    rows, columns = linear_sum_assignment(overlap, maximize=True)
    names = -1 - np.arange(len(overlap))
    names[rows] = np.unique(labels)[columns]
    return names[np.unique(states, return_inverse=True)[1]]


def score(states: np.ndarray, labels: np.ndarray, subjects: np.ndarray) -> dict[str, float]:
    """Score all frames together, and then each subject alone, with a relabelling of their own."""
    masks = [subjects == subject for subject in np.unique(subjects)]
    hamming, ari = _agreement(states, labels)
    each = [_agreement(states[mask], labels[mask]) for mask in masks]
    hamming_own, ari_own = np.average(each, axis=0, weights=[mask.sum() for mask in masks])
    return {"hamming": hamming, "ari": ari, "hamming_own": hamming_own, "ari_own": ari_own}


def hamming_distance(states: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(relabel(states, labels) != labels))


def _agreement(states: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    return hamming_distance(states, labels), adjusted_rand_score(labels, states)
