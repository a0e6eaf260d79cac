"""The bags of words that the topic benchmarks share."""

import numpy as np
from scipy.sparse import csr_array

from benchmarks.problems import data_folder

SIDE = 25
BARS = (
    np.vstack([np.kron(np.eye(SIDE), np.ones(SIDE)), np.kron(np.ones(SIDE), np.eye(SIDE))]) / SIDE
)


def bars(kind="unequal", seed=0, documents=1566, length=400):
    """Draw documents, (J, 625), from the rows and columns of a grid, the rarest at 1/20 the rate.

    In "noisy" ones a tenth of the tokens are uniform. "bursty" ones also repeat five words.
    """
    random = np.random.default_rng(seed)
    rates = np.geomspace(1, 1 / 20, len(BARS))[np.arange(len(BARS)).reshape(SIDE, 2).T.ravel()]
    words = random.dirichlet(2 * rates / rates.sum(), documents) @ BARS
    if kind == "bursty":
        bursts = np.stack([random.multinomial(5, own) for own in words]) / 5
        words = 0.8 * words + 0.2 * bursts
    if kind != "unequal":
        words = 0.9 * words + 0.1 / SIDE**2
    return csr_array(random.multinomial(length, words).astype(float))


def recovered(weights):
    """Count the bars that are within a total variation of 0.2 of some topic, (K, 625)."""
    topics = weights / weights.sum(1, keepdims=True)
    return int((np.abs(BARS[:, None] - topics).sum(2).min(1) / 2 < 0.2).sum())


def real(name):
    """Return the training and test documents of "nips" or "20ng", and the former's groups."""
    file = np.load(data_folder() / "text" / f"{name}.npz")
    counts = csr_array((file["data"].astype(float), file["indices"], file["indptr"]), file["shape"])
    is_test = file["is_test"]
    return counts[~is_test], counts[is_test], file["label"][~is_test] if "label" in file else None
