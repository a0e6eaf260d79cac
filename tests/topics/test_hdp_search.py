from collections import defaultdict
from math import factorial, prod

import numpy as np
import pytest
from scipy.sparse import csr_array

from torch_spahm.topics._hdp.franchise import Franchise, Priors, log_joint, log_stirling
from torch_spahm.topics._hdp.search import Search

PRIORS = Priors(alpha=2.5, gamma=0.8, smoothing=0.3)


def seatings(documents, width, priors):
    """Run the franchise forwards in every way. Yield the topics, tables and probability."""
    alpha, gamma, smoothing = priors
    tokens = [(j, word) for j, words in enumerate(documents) for word in words]

    def extend(seats, tables, chance):
        labels = [tables[seat][1] for seat in seats]
        if len(seats) == len(tokens):
            yield labels, tables, chance
            return
        j, word = tokens[len(seats)]
        dishes, diners = [k for _, k in tables], sum(tables[seat][0] == j for seat in seats)
        ways = [(t, tables, seats.count(t)) for t, (own, _) in enumerate(tables) if own == j]
        for k in range(len(set(dishes)) + 1):
            weight = alpha * (dishes.count(k) or gamma) / (len(dishes) + gamma)
            ways.append((len(tables), [*tables, (j, k)], weight))
        for seat, after, weight in ways:
            said = [w for (_, w), k in zip(tokens, labels, strict=False) if k == after[seat][1]]
            fit = (said.count(word) + smoothing) / (len(said) + width * smoothing)
            yield from extend([*seats, seat], after, chance * fit * weight / (diners + alpha))

    yield from extend([], [], 1.0)


def test_the_objective_equals_enumeration():
    counts = csr_array([[2.0, 1, 0], [0, 1, 2]])
    corpus = Search(counts, PRIORS, np.random.default_rng(0)).corpus
    words, owners = corpus.words[corpus.cells], corpus.documents[corpus.cells]
    totals, states = defaultdict(float), {}
    for labels, tables, chance in seatings([words[owners == j] for j in (0, 1)], 3, PRIORS):
        state = Franchise.of(corpus, np.array(labels), counts.shape)
        state.tables[:] = 0
        np.add.at(state.tables, tuple(zip(*tables, strict=True)), 1)
        state = state.packed(0)
        cells = np.zeros((len(corpus.words), len(state.sizes)), int)
        np.add.at(cells, (corpus.cells, state.labels), 1)
        topics = [tuple(column) for column in np.vstack([cells, state.tables]).T]
        # Topics that cannot be told apart are one outcome here, and several in the objective.
        twins = prod(factorial(topics.count(each)) for each in set(topics))
        key = tuple(sorted(topics))
        totals[key] += chance * twins
        states[key] = state
    assert len(totals) > 100
    assert max(state.tables.max() for state in states.values()) == 3
    for key, state in states.items():
        assert log_joint(corpus, state, PRIORS) == pytest.approx(np.log(totals[key]))


def test_stirling_numbers_are_the_coefficients_of_a_rising_factorial():
    expected = np.polynomial.polynomial.polyfromroots(-np.arange(12))
    assert np.exp(log_stirling(12, 6)[12]) == pytest.approx(expected[:7])


MOVES = ["move_locally", "reconfigure_documents", "reconfigure_words", "remove_topics"]
GROWING = ["split_topics", "open_topics"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("move", [*MOVES, *GROWING, "sample"])
def test_a_move_gains_what_it_says(move, seed):
    random = np.random.default_rng(seed)
    topics = np.kron(np.eye(4), np.ones(3)) / 3
    counts = csr_array(random.multinomial(30, random.dirichlet([0.2] * 4, 25) @ topics) * 1.0)
    search = Search(counts, PRIORS, random)
    labels = random.integers(2 if move in GROWING else 7, size=len(search.tokens))
    state = Franchise.of(search.corpus, labels, counts.shape)
    gains = []
    for _ in range(3):
        state = state.packed(2 * len(state.sizes) if move in GROWING else 0)
        before = log_joint(search.corpus, state, PRIORS)
        gains.append(getattr(search, move)(state))
        assert log_joint(search.corpus, state, PRIORS) - before == pytest.approx(
            gains[-1], abs=1e-5
        )
        recounted = Franchise.of(search.corpus, state.labels, counts.shape).packed(0)
        assert (state.packed(0).by_word == recounted.by_word).all()
        assert (state.tables <= state.by_document).all()
        assert (state.served[:-1] == state.tables.sum(0)).all()
    assert gains[0] > 0
    assert move == "sample" or min(gains) >= 0
