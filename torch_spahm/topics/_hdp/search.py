"""The order of the moves, from a short Gibbs run to the end of the climb."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from torch_spahm.search.climb import climb
from torch_spahm.topics._hdp.franchise import Corpus, Franchise, Priors, log_joint
from torch_spahm.topics._hdp.moves import Plan, move_tables, reconfigure, reconfigure_each
from torch_spahm.topics._hdp.tokens import BEST, SAMPLE, fit_tables, sweep

_GIBBS_SWEEPS = 10
_GIBBS_SPREAD = 0.1
_SPLIT_SWEEPS = 6
# A new topic looks 0.1 to 0.3 nats a token worse than it is until the others have adapted.
_SLACK = 0.3
_PATIENCE = 3
_TOLERANCE = 1e-3  # nats a token


class Found(NamedTuple):
    state: Franchise
    log_joint: float


class Search:
    """Climbs log p(x, n, m) for one corpus, (J, W). Each move on a `Franchise` returns its gain.

    Args:
        report: Called with the number of topics and the log joint a token, as they change.
    """

    def __init__(
        self,
        counts: csr_array,
        priors: Priors,
        random: np.random.Generator,
        report: Callable[[int, float], None] = lambda *_: None,
    ) -> None:
        self.priors, self.random, self.shape, self.report = priors, random, counts.shape, report
        self.corpus = corpus = Corpus.of(counts, priors.alpha, random)
        self.tokens = np.arange(len(corpus.cells))
        self.documents = _runs(corpus.documents[corpus.cells], counts.shape[0])
        self.words = _runs(corpus.words[corpus.cells], counts.shape[1])

    def run(self, initial_topics: int, max_steps: int) -> tuple[Found, int, bool]:
        """Return where the search ended, the steps taken, and whether no move helps there."""
        labels = self.random.integers(min(initial_topics, len(self.tokens)), size=len(self.tokens))
        state = Franchise.of(self.corpus, labels, self.shape).packed(0)
        self.sample(state)
        self.move_locally(state)
        found, first, _ = climb(self._scored(state), lambda same: same, [self._regrow], max_steps)
        found, second, ended = climb(found, lambda same: same, [self._polish], max_steps - first)
        return found, first + second, ended

    def sample(self, state: Franchise) -> float:
        shared, every = (self.corpus, state, self.priors, self.tokens), _among(0, len(state.sizes))
        sweeps = range(_GIBBS_SWEEPS)
        return sum(sweep(*shared, SAMPLE, every, _GIBBS_SPREAD, self.random) for _ in sweeps)

    def move_locally(self, state: Franchise) -> float:
        """Move single tokens, then whole tables, and then merge or open tables."""
        shared, every = (self.corpus, state, self.priors), _among(0, len(state.sizes))
        gain = sum(sweep(*shared, self.tokens, BEST, every, 0.0, self.random) for _ in range(2))
        smoothed = (state.by_word + self.priors.smoothing).astype(np.float32)
        log_topics = np.log(smoothed / smoothed.sum(0))
        gain += move_tables(*shared, self.documents[1], log_topics, self.random)
        return gain + fit_tables(*shared, self.tokens)

    def reconfigure_documents(self, state: Franchise) -> float:
        return self._reconfigure_each(state, self.documents)

    def reconfigure_words(self, state: Franchise) -> float:
        return self._reconfigure_each(state, self.words)

    def remove_topics(self, state: Franchise) -> float:
        """Try to merge each topic into its likest, or else to deal its tokens out to the rest."""
        gain, likest, members = 0.0, _likest(state), _members(state)
        for k in sorted(members, reverse=True):  # the smallest first
            others = _among(0, len(state.sizes), banned=k)
            plans = [Plan(likest[k], 0, 0.0, others, 1), Plan(-1, 2, 0.0, others, 2)]
            for plan in plans[likest[k] not in members :] if len(members) > 1 else ():
                if won := self._reconfigure(state, members[k], plan):
                    gain, tokens = gain + won, members.pop(k)
                    for other in np.unique(labels := state.labels[tokens]):
                        joined = [members.get(other, tokens[:0]), tokens[labels == other]]
                        members[other] = np.sort(np.concatenate(joined), kind="stable")
                    break
        return gain

    def split_topics(self, state: Franchise, slack: float = 0.0) -> float:
        """Try to split each topic or, failing that, to deal it and its likest out again.

        `state` must be packed, with two empty topics for each that is in use.
        """
        gain, likest, members = 0.0, _likest(state), _members(state)
        count = len(members)
        for k in range(count):
            pair = _among(count + 2 * k, count + 2 * k + 2)
            plan = Plan(-1, _SPLIT_SWEEPS, 1.0, pair, 3, slack)
            for group in [{k}, {k, likest[k]}][: 1 if slack else 2]:
                if group <= members.keys():
                    tokens = np.sort(np.concatenate([members[own] for own in group]), kind="stable")
                    if won := self._reconfigure(state, tokens, plan):
                        gain += won
                        members = {own: members[own] for own in members.keys() - group}
        return gain

    def open_topics(self, state: Franchise, slack: float = 0.0) -> float:
        """Offer documents a topic of their own, until a packed `state` has no empty one left.

        Splits alone miss the small topics that only a few documents would share.
        """
        gain, new, (order, bounds) = 0.0, int(np.count_nonzero(state.sizes)), self.documents
        for j in self.random.permutation(np.flatnonzero(np.diff(bounds))):
            if new == len(state.sizes):
                break
            plan = Plan(new, 0, 0.0, _among(0, new + 1), 3, slack)
            gain += self._reconfigure(state, order[bounds[j] : bounds[j + 1]], plan)
            new += bool(state.sizes[new])
        return gain

    def _regrow(self, found: Found) -> Found:
        """Add topics freely, let all adapt by sampling, and remove those that do not pay.

        Topics that have adapted to one another resist any single split or merge, so those alone
        would leave their number where it began.
        """
        state = found.state
        for _ in range(_PATIENCE):
            self.open_topics(state := state.packed(len(state.sizes)), _SLACK)
            state = state.packed(0)
            self.split_topics(state := state.packed(2 * len(state.sizes)), _SLACK)
            self.sample(state := state.packed(0))
            self.move_locally(state)
            self.remove_topics(state := state.packed(0))
            if self._beats(new := self._scored(state), found):
                return new
            state = new.state
        return found

    def _polish(self, found: Found) -> Found:
        self.split_topics(state := found.state.packed(2 * len(found.state.sizes)))
        self.remove_topics(state := state.packed(0))
        state = state.packed(1)
        for move in (self.reconfigure_documents, self.reconfigure_words, self.move_locally):
            move(state)
        new = self._scored(state)
        is_other = len(new.state.sizes) != len(found.state.sizes)
        return new if is_other or self._beats(new, found) else found

    def _beats(self, new: Found, old: Found) -> bool:
        return new.log_joint > old.log_joint + _TOLERANCE * len(self.tokens)

    def _scored(self, state: Franchise) -> Found:
        found = Found(state.packed(0), log_joint(self.corpus, state, self.priors))
        self.report(len(found.state.sizes), found.log_joint / len(self.tokens))
        return found

    def _reconfigure(self, state: Franchise, tokens: np.ndarray, plan: Plan) -> float:
        return reconfigure(self.corpus, state, self.priors, tokens, plan, self.random)

    def _reconfigure_each(self, state: Franchise, runs: tuple[np.ndarray, np.ndarray]) -> float:
        plan = Plan(-1, 2, 0.0, _among(0, len(state.sizes)), 2)
        return reconfigure_each(self.corpus, state, self.priors, *runs, plan, self.random)


def _among(first: int, last: int, banned: int = -1) -> np.ndarray:
    return np.array([first, last, banned])


def _runs(owners: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens sorted by their owners, and where each owner's begin."""
    bounds = np.append(0, np.bincount(owners, minlength=count).cumsum())
    return np.argsort(owners, kind="stable"), bounds


def _members(state: Franchise) -> dict[int, np.ndarray]:
    order, bounds = _runs(state.labels, 0)
    return {k: own for k, own in enumerate(np.split(order, bounds[1:-1])) if len(own)}


def _likest(state: Franchise) -> list[int]:
    """Pair each topic of a packed state with the likest in its words and its documents."""
    sizes = state.sizes[state.sizes > 0]
    roots = (np.sqrt(own[:, : len(sizes)] / sizes) for own in (state.by_word, state.by_document))
    return (sum(root.T @ root for root in roots) - 3 * np.eye(len(sizes))).argmax(1).tolist()
