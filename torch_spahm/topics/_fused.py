"""The fused LDA model."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from scipy.special import digamma
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.utils import check_array

from torch_spahm._arrays import pack_words, unpack_words
from torch_spahm._checks import require_count
from torch_spahm.aggregation import Arrays, Fused
from torch_spahm.errors import InputError
from torch_spahm.topics._documents import in_words


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedLDA(Fused):
    """A working scikit-learn model, and where its topics came from.

    Attributes:
        model: A fitted `LatentDirichletAllocation`. Each topic has the word counts of all its
            copies together, and each prior is the median of the clients'.
        vocabulary: The word of each column, as ``CountVectorizer(vocabulary=...)`` takes it; or
            each column's number as text, if the clients named none.
        assignments: One (K_j,) int64 array a client: the global topic that each of its own became,
            or -1 for one that held no words.
        counts: (L,) how many clients hold each topic.
    """

    model: LatentDirichletAllocation
    vocabulary: list[str]
    assignments: list[np.ndarray] = field(default_factory=list)
    counts: np.ndarray

    _KIND = "fused-lda"

    def top_words(self, count: int = 10) -> list[list[str]]:
        """Return each topic's likeliest words, the likeliest first."""
        require_count(count, "count")
        order = np.argsort(-self.model.components_, axis=1, kind="stable")[:, :count]
        return [[self.vocabulary[column] for column in columns] for columns in order]

    @classmethod
    def _read(cls, arrays: Arrays) -> Self:  # type: ignore[override]
        if not {"atoms", "counts", "priors"} <= arrays.keys():
            raise InputError(
                f"Expected fused topics, got the arrays {sorted(arrays)}. An LDAAggregator has "
                "them from its second round on."
            )
        totals = arrays["atoms"].numpy(force=True)
        model = _build_model(totals, *arrays["priors"].tolist())
        model.words_ = unpack_words(arrays, "vocabulary")
        return cls(
            model=model,
            vocabulary=model.words_ or [*map(str, range(totals.shape[1]))],
            counts=arrays["counts"].numpy(force=True),
        )

    def _write(self) -> Arrays:
        alpha, eta = self.model.doc_topic_prior_, self.model.topic_word_prior_
        return {
            "atoms": torch.tensor(self.model.components_ - eta),
            "counts": torch.tensor(self.counts),
            "priors": torch.tensor([alpha, eta], dtype=torch.float64),
            "vocabulary": pack_words(self.vocabulary),
        }


class _LDA(LatentDirichletAllocation):
    """Reads a data frame's columns by word."""

    words_: list[str] = []  # noqa: RUF012

    def transform(self, X: Any, **options: Any) -> np.ndarray:
        return super().transform(in_words(X, self.words_), **options)

    def score(self, X: Any, y: Any = None) -> float:
        return super().score(in_words(X, self.words_), y)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        return super().partial_fit(in_words(X, self.words_), y)

    def perplexity(self, X: Any, sub_sampling: bool = False) -> float:
        """scikit-learn's own, alone of its methods, needs documents of the model's dtype."""
        documents = check_array(in_words(X, self.words_), "csr", dtype=np.float64)
        return super().perplexity(documents, sub_sampling)


def _build_model(totals: np.ndarray, alpha: float, eta: float) -> LatentDirichletAllocation:
    model = _LDA(len(totals), doc_topic_prior=alpha, topic_word_prior=eta, random_state=0)
    model.components_ = weights = totals + eta
    expected_log = digamma(weights) - digamma(weights.sum(1, keepdims=True))
    model.exp_dirichlet_component_ = np.exp(expected_log)
    model.doc_topic_prior_, model.topic_word_prior_ = alpha, eta
    model.n_features_in_, model.n_iter_, model.n_batch_iter_ = totals.shape[1], 0, 1
    model.random_state_ = np.random.RandomState(0)
    return model
