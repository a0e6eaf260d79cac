"""The client's half of fusing LDA models."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.pipeline import Pipeline
from torch import Tensor

from torch_spahm._arrays import pack_words, unpack_words
from torch_spahm.aggregation import MATCH, Arrays
from torch_spahm.errors import InputError
from torch_spahm.topics._aggregator import COUNTS, VOCABULARY
from torch_spahm.topics._documents import expect, read_counts
from torch_spahm.topics._fused import FusedLDA
from torch_spahm.topics._hdp.estimator import HDP

_TRACE = 1e-6  # of a topic's commonest word; dropping less keeps the topics sparse


class LDAClient:
    """Answers an `LDAAggregator` for one fitted model, which it never changes.

    It remembers nothing between messages, so a new one can be made for each.

    Args:
        model: A fitted `HDP` or `LatentDirichletAllocation`, or a pipeline of a vectoriser and one.
        vocabulary: The word of each of its columns: a list, a mapping from word to column, or the
            fitted `CountVectorizer`. By default its feature names. Without any, every client must
            have the same columns.
        documents: Its word counts, (J, W), or the texts if it has a pipeline, for refinement.
    """

    def __init__(self, model: Any, vocabulary: Any = None, documents: Any = None) -> None:
        self._pipeline = model if isinstance(model, Pipeline) else None
        model = model[-1] if self._pipeline else model
        if not isinstance(model, LatentDirichletAllocation | HDP):
            raise InputError(
                f"Expected a LatentDirichletAllocation, got {type(model).__name__}. "
                "An HDP will do too."
            )
        if not hasattr(model, "components_"):
            raise InputError(f"Expected a fitted {type(model).__name__}. Call its fit() first.")
        counts = (model.components_ - model.topic_word_prior_).astype(np.float64)
        self._counts = np.where(counts < _TRACE * abs(counts).max(1, keepdims=True), 0, counts)
        self._priors: dict[str, Any] = {"priors": [model.doc_topic_prior_, model.topic_word_prior_]}
        if isinstance(model, HDP):
            self._priors["search_prior"] = model.topic_word_prior
        if vocabulary is None and self._pipeline and len(self._pipeline) > 1:
            # A hashing vectoriser names no words, but gives every client the same columns.
            is_named = hasattr(self._pipeline[0], "get_feature_names_out")
            vocabulary = self._pipeline[:-1].get_feature_names_out() if is_named else None
        if vocabulary is None:
            vocabulary = getattr(model, "feature_names_in_", None)
        self._words = [] if vocabulary is None else _read_words(vocabulary, counts.shape[1])
        self._documents = None if documents is None else self._read_documents(documents, model)

    def reply(self, stage: str, shared: Arrays) -> Arrays:
        """Answer the server's request for `stage`."""
        if stage == VOCABULARY:
            width = torch.tensor(self._counts.shape[1])
            return {"vocabulary": pack_words(self._words), "width": width}
        if stage == COUNTS:
            return {"sums": self._expected_counts(shared)}
        if stage != MATCH or "vocabulary" not in shared:
            raise InputError(
                f"Expected a request from an LDAAggregator, got the stage {stage!r}. "
                "Give the server's strategy aggregator=LDAAggregator()."
            )
        priors = {
            name: torch.tensor(own, dtype=torch.float64) for name, own in self._priors.items()
        }
        return {"atoms": self._in_columns(unpack_words(shared, "vocabulary")), **priors}

    def predictor(self, result: Arrays) -> LatentDirichletAllocation | Pipeline:
        """Build the fused model from the server's result, for documents in this client's columns.

        It gives a document the topics that the whole fused model would. If this client has a
        pipeline, the model comes as its last step.
        """
        fused = FusedLDA.from_arrays(result)
        model = fused.model
        if self._words:
            columns = self._columns_among(fused.vocabulary)
            # A word that the vocabulary lacks favours no topic.
            known = model.exp_dirichlet_component_[:, columns]
            model.exp_dirichlet_component_ = np.where(columns < 0, 0, known)
            known = model.components_[:, columns]
            model.components_ = np.where(columns < 0, model.topic_word_prior_, known)
            model.n_features_in_ = len(columns)
        if self._pipeline:
            return Pipeline([*self._pipeline.steps[:-1], (self._pipeline.steps[-1][0], model)])
        return model

    def _read_documents(self, documents: Any, model: Any) -> csr_array:
        if self._pipeline and len(self._pipeline) > 1:
            try:
                documents = self._pipeline[:-1].transform(documents)
            except (AttributeError, TypeError, ValueError) as error:
                raise InputError(
                    "Expected documents as its pipeline takes them, such as a list of texts, got "
                    f"{type(documents).__name__} ({error})."
                ) from error
        counts = read_counts(documents, self._counts.shape[1])
        # Columns are taken by position, so a data frame in another order would count other words.
        names = list(getattr(documents, "columns", ()))
        fitted = list(getattr(model, "feature_names_in_", self._words))
        if names != fitted and not set(names).isdisjoint(fitted):
            name, word = next(
                pair for pair in zip(names, fitted, strict=True) if pair[0] != pair[1]
            )
            raise InputError(
                f"Expected documents with the model's columns in order, got {name!r} for {word!r}."
            )
        return counts

    def _expected_counts(self, shared: Arrays) -> Tensor:
        if self._documents is None:
            raise InputError("refinement_rounds needs documents. Pass them to LDAClient.")
        (alpha, eta), weights = shared["priors"].tolist(), shared["atoms"].numpy(force=True)
        columns = np.arange(weights.shape[1])
        if self._words:
            columns = self._columns_among(unpack_words(shared, "vocabulary"))
        topics = (weights + eta) / (weights + eta).sum(1, keepdims=True)
        known, sums = columns >= 0, np.zeros(weights.shape, np.float32)
        prior = np.full(len(topics), alpha)
        sums[:, columns[known]] = expect(
            self._documents[:, known], topics[:, columns[known]], prior
        )[1]
        return torch.from_numpy(sums)

    def _columns_among(self, agreed: list[str]) -> np.ndarray:
        column_of = {word: column for column, word in enumerate(agreed)}
        return np.array([column_of.get(word, -1) for word in self._words])

    def _in_columns(self, agreed: list[str]) -> Tensor:
        if bool(agreed) != bool(self._words):
            raise InputError("Expected every client to have a vocabulary, or none of them.")
        if not agreed:
            return torch.tensor(self._counts)
        columns = self._columns_among(agreed)
        if missing := int((columns < 0).sum()):
            warnings.warn(
                f"{missing} of this model's {len(columns)} words are left out, because the "
                "vocabulary was settled without this client.",
                stacklevel=3,
            )
        counts = np.zeros((len(self._counts), len(agreed)))
        counts[:, columns[columns >= 0]] = self._counts[:, columns >= 0]
        return torch.from_numpy(counts)


def _read_words(vocabulary: Any, width: int) -> list[str]:
    vocabulary = getattr(vocabulary, "vocabulary_", vocabulary)
    if hasattr(vocabulary, "fit"):
        raise InputError(f"vocabulary: expected a fitted {type(vocabulary).__name__}. Call fit().")
    if hasattr(vocabulary, "items") and all(isinstance(key, str) for key, _ in vocabulary.items()):
        vocabulary = dict(vocabulary.items())  # a pandas Series would yield its columns as words
    if isinstance(vocabulary, str | set | frozenset) or not isinstance(vocabulary, Iterable):
        raise InputError(
            "vocabulary: expected a list, a mapping or a fitted CountVectorizer, "
            f"got {type(vocabulary).__name__}."
        )
    if isinstance(vocabulary, Mapping):
        if set(vocabulary.values()) != set(range(len(vocabulary))):
            raise InputError("vocabulary: expected it to map words to the columns 0, 1, 2, ...")
        vocabulary = sorted(vocabulary, key=vocabulary.__getitem__)
    words = [str(word) for word in vocabulary]
    if len(words) != width:
        raise InputError(f"vocabulary: expected the model's {width} words, got {len(words)}.")
    [(word, times)] = Counter(words).most_common(1)
    if times > 1:
        raise InputError(f"vocabulary: expected each word once, got {word!r} {times} times.")
    return words
