"""The scikit-learn estimator around the search and the online inference."""

import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, vstack
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from torch_spahm._checks import require_count
from torch_spahm._progress import spinner
from torch_spahm.errors import ConvergenceWarning, InputError
from torch_spahm.topics._documents import completion_score, expect, read_counts
from torch_spahm.topics._hdp.franchise import Priors
from torch_spahm.topics._hdp.online import Window, local_step, parameters
from torch_spahm.topics._hdp.search import Search

MAX_TOKENS = 10**8
_PRIORS = 1e-10, 1e10  # the compiled loops multiply them in single precision
_SOFT_PASSES = 12
_FIRST_STEPS, _FIRST_DOCUMENTS = 8, 200
_DECAY = 0.6
_WINDOW_DOCUMENTS, _WINDOW_CELLS = 2000, 500_000


class HDP(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A hierarchical Dirichlet process topic model, which finds its own number of topics.

    Args:
        initial_topics: How many random topics it starts from.
        alpha: A document's concentration. The larger it is, the more topics a document mixes.
        gamma: The corpus's concentration.
        topic_word_prior: λ in the search, each word's prior count in a topic. Less finds more
            topics.
        smoothing: What is added to each count in `components_`. Rare words are predicted better
            with less than λ.
        max_iter: The most steps of the search. A step goes over the corpus about 20 times.
        total_samples: For `partial_fit`, the documents in the whole corpus. By default, as many as
            have been seen.
        random_state: Seeds the start and the proposals.
        verbose: Whether to show progress. By default it does on a terminal.

    Attributes:
        components_: (K, W) each topic's expected word counts, plus `smoothing`.
        n_components_: K. After `fit`, the topics are numbered from the largest down.
        log_joint_: log p(x, n, m) where the search ended.
        n_iter_: The steps of the search.
        n_batch_iter_: The minibatches that `partial_fit` has taken in since the search.
    """

    _window: csr_array  # the documents since the last moves

    def __init__(
        self,
        initial_topics: int = 1,
        *,
        alpha: float = 1.0,
        gamma: float = 1.0,
        topic_word_prior: float = 0.5,
        smoothing: float = 0.1,
        max_iter: int = 100,
        total_samples: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | None = None,
    ) -> None:
        self.initial_topics = initial_topics
        self.alpha = alpha
        self.gamma = gamma
        self.topic_word_prior = topic_word_prior
        self.smoothing = smoothing
        self.max_iter = max_iter
        self.total_samples = total_samples
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: None = None) -> Self:
        """Search for the topics of the documents' word counts, (J, W).

        Topics that have adapted to one another resist any single split or merge. So it also splits
        them freely, samples again and removes those that do not pay, and keeps the outcome only if
        the objective rose. It holds every token in memory, and refuses more than 100 million.

        Warns:
            ConvergenceWarning: If `max_iter` ended the search.
        """
        if not self._search(self._read(X, reset=True), self.max_iter):
            message = f"The search was still improving after max_iter={self.max_iter}. Raise it."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def partial_fit(self, X: Any, y: None = None) -> Self:
        """Take in one minibatch, best of a few hundred documents.

        The first is searched briefly, as in `fit`. If it is small, that is done again whenever the
        stream has doubled, up to 200 documents. After every 2,000 documents, or fewer long ones,
        topics are split, merged and deleted, and so their number and their order change.
        """
        counts = self._read(X, reset=not hasattr(self, "components_"))
        if not hasattr(self, "components_"):
            return self._begin_stream(counts)
        if not counts.nnz:
            return self
        if self._window.shape[0] == self._seen < _FIRST_DOCUMENTS:
            next_search = min(2 ** self._seen.bit_length(), _FIRST_DOCUMENTS)
            if self._seen + counts.shape[0] >= next_search:
                _require_searchable(counts := vstack([self._window, counts], "csr"))
                return self._begin_stream(counts)
        self.n_batch_iter_ += 1
        size, earlier = counts.shape[0], self._seen
        self._seen += size
        before, now = (max(self.total_samples or n, size) for n in (earlier, self._seen))
        # The step is by documents, so that it does not depend on how the stream is cut up.
        step = min(size / self._seen**_DECAY / 256 ** (1 - _DECAY), 1 - 1e-3)
        step = max(step, size / self._seen)
        weights = self._weights * (now / (before if self.n_batch_iter_ > 1 else earlier))
        sums = local_step(counts, weights, self.alpha, self.smoothing)[1]
        weights = (1 - step) * weights + step * now / size * sums
        self._window = vstack([self._window, counts], "csr")
        if self._window.shape[0] >= _WINDOW_DOCUMENTS or self._window.nnz >= _WINDOW_CELLS:
            recent, self._window = self._window[-_WINDOW_DOCUMENTS:], counts[:0]
            weights = Window(recent, weights, self.alpha, self.smoothing, self._random).moved()
        self._keep(weights)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return each document's shares of the topics, (J, K). An empty one gets the corpus's."""
        counts = self._read(X, reset=False)
        topics, prior = parameters(self._weights, self.alpha, self.smoothing)
        shares = expect(counts, topics, prior)[0] + prior
        return shares / shares.sum(1, keepdims=True)

    def score(self, X: Any, y: None = None) -> float:
        """Return the log likelihood a token of a fifth of each document's words, given the rest."""
        return completion_score(self._read(X, reset=False), self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        return tags

    @property
    def _weights(self) -> np.ndarray:
        return np.maximum(self.components_ - self.topic_word_prior_, 0)

    def _begin_stream(self, counts: csr_array) -> Self:
        self._search(counts, min(self.max_iter, _FIRST_STEPS))
        if self._seen < _FIRST_DOCUMENTS:
            self._window = counts
        return self

    def _search(self, counts: csr_array, max_steps: int) -> bool:
        self._random = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        priors = Priors(float(self.alpha), float(self.gamma), float(self.topic_word_prior))
        with spinner("Finding topics", self.verbose) as show:
            search = Search(
                counts, priors, self._random, lambda k, f: show(f"{k} topics, {f:.3f} nats a token")
            )
            found, self.n_iter_, converged = search.run(self.initial_topics, max_steps)
        # Hard assignments give each word to too few topics to predict well.
        weights = found.state.by_word.T.astype(float)
        for _ in range(_SOFT_PASSES):
            weights = local_step(counts, weights, self.alpha, self.smoothing)[1]
        self._keep(weights[np.argsort(-weights.sum(1), kind="stable")])
        self.log_joint_, self.n_batch_iter_ = found.log_joint, 0
        self._seen, self._window = counts.shape[0], counts[:0]
        return converged

    def _keep(self, weights: np.ndarray) -> None:
        """Set the attributes, under the names that scikit-learn's LDA has for them."""
        self.components_ = weights + self.smoothing
        self.n_components_ = self._n_features_out = len(weights)
        self.topic_word_prior_, self.doc_topic_prior_ = self.smoothing, self.alpha / len(weights)

    def _read(self, X: Any, reset: bool) -> csr_array:
        if not reset:
            check_is_fitted(self, "components_")
        for name in ("initial_topics", "max_iter"):
            require_count(getattr(self, name), name)
        if self.total_samples is not None:
            require_count(self.total_samples, "total_samples")
        low, high = _PRIORS
        for name in ("alpha", "gamma", "topic_word_prior", "smoothing"):
            if not (isinstance(value := getattr(self, name), Real) and low <= float(value) <= high):
                raise InputError(
                    f"{name}: expected a positive number, from {low:g} to {high:g}, got {value!r}."
                )
        counts = read_counts(X, None if reset else self.n_features_in_)
        if reset and not counts.nnz:
            raise InputError("Expected documents with words, but every count is 0.")
        if reset:
            _require_searchable(counts)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return counts


def _require_searchable(counts: csr_array) -> None:
    if (tokens := counts.sum()) > MAX_TOKENS:
        raise InputError(
            f"The corpus has {tokens:,.0f} tokens, over the limit of {MAX_TOKENS:,}. "
            "Pass it to partial_fit in smaller minibatches."
        )
