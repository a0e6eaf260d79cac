"""A site's fitted topic model, its words and its documents."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.pipeline import Pipeline

from torch_spahm.aggregation import Arrays, Policy, Site
from torch_spahm.errors import InputError
from torch_spahm.topics._aggregator import LDAAggregator
from torch_spahm.topics._documents import in_words, read_counts, require_own
from torch_spahm.topics._fused import FusedLDA
from torch_spahm.topics._hdp.estimator import HDP

_TRACE = 1e-6  # of a topic's commonest word; dropping less keeps the topics sparse


class LDAClient(Site):
    """Answers an `LDAAggregator` for one fitted model, which it never changes.

    It remembers nothing between messages, so a new one can be made for each.

    Args:
        model: A fitted `HDP` or `LatentDirichletAllocation`, or a pipeline of a vectoriser and one.
        vocabulary: The word of each of its columns: a list, a mapping between words and columns
            such as gensim's `Dictionary`, or the fitted `CountVectorizer`. By default its feature
            names. Without any, every client must have the same columns.
        documents: Its word counts, (J, W), or the texts if it has a pipeline, for refinement.
            They replace the model's own counts, so give all of them. Another model's are refused.
            Without them, the policy takes a word to stand up to five times in a document.
        policy: The site's rules. Words and topics of too few documents are withheld.
    """

    def __init__(
        self,
        model: Any,
        vocabulary: Any = None,
        documents: Any = None,
        *,
        policy: Policy | None = None,
    ) -> None:
        super().__init__(LDAAggregator(1)._program, self, policy=policy)
        self._pipeline = model if isinstance(model, Pipeline) else None
        model = model[-1] if self._pipeline else model
        if not isinstance(model, LatentDirichletAllocation | HDP):
            got = type(model).__name__
            raise InputError(f"Expected an HDP or a LatentDirichletAllocation, got {got}.")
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
        self._size = None if self._documents is None else self._documents.shape[0]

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
            model.n_features_in_, model.words_ = len(columns), self._words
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
        fitted = list(getattr(model, "feature_names_in_", self._words))
        counts = read_counts(in_words(documents, fitted), self._counts.shape[1])
        require_own(counts, self._counts.sum(0))
        return counts

    def _columns_among(self, agreed: list[str]) -> np.ndarray:
        column_of = {word: column for column, word in enumerate(agreed)}
        return np.array([column_of.get(word, -1) for word in self._words])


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
        columns = range(len(vocabulary))
        if set(vocabulary.values()) == set(columns):
            vocabulary = sorted(vocabulary, key=vocabulary.__getitem__)
        elif set(vocabulary) == set(columns):
            vocabulary = [vocabulary[column] for column in columns]
        else:
            raise InputError("vocabulary: expected it to map words to the columns 0, 1, 2, ...")
    words = [str(word) for word in vocabulary]
    if len(words) != width:
        raise InputError(f"vocabulary: expected the model's {width} words, got {len(words)}.")
    [(word, times)] = Counter(words).most_common(1)
    if times > 1:
        raise InputError(f"vocabulary: expected each word once, got {word!r} {times} times.")
    return words
