"""The moves of the maximisation-expectation search. Each is undone unless the log joint rises."""

from typing import NamedTuple

import numpy as np

from torch_spahm._compiled import compiled
from torch_spahm.topics._hdp.franchise import Corpus, Franchise, Priors
from torch_spahm.topics._hdp.tokens import (
    BEST,
    GIVEN,
    SAMPLE,
    fit_tables,
    set_tables,
    sweep,
    tables_of,
)

_ROUNDING = 1e-7
_SLACK = 3.0  # the nats by which a table's estimated gain may fall short of its true one


class Plan(NamedTuple):
    """How a set of tokens is reconfigured.

    Attributes:
        start: The topic that all begin in, or -1 to have the first sweep place them one by one.
        samples: Sweeps of the sampler.
        spread: As `sweep` takes it.
        choices: As `sweep` takes them.
        climbs: The most sweeps of local search that follow.
        slack: The nats a token that may be lost, within a larger move that must gain.
    """

    start: int
    samples: int
    spread: float
    choices: np.ndarray
    climbs: int
    slack: float = 0.0


@compiled()
def reconfigure(
    corpus: Corpus,
    state: Franchise,
    priors: Priors,
    tokens: np.ndarray,
    plan: Plan,
    random: np.random.Generator,
) -> float:
    """Assign `tokens` afresh. Return the gain, or 0 if they were put back."""
    labels, tables = state.labels[tokens].astype(np.int64), tables_of(corpus, state, tokens)
    gain = sweep(
        corpus, state, priors, tokens, GIVEN, np.full_like(labels, plan.start), 0.0, random
    )
    for _ in range(plan.samples):
        gain += sweep(corpus, state, priors, tokens, SAMPLE, plan.choices, plan.spread, random)
    for _ in range(plan.climbs):
        step = sweep(corpus, state, priors, tokens, BEST, plan.choices, 0.0, random)
        gain += step
        if step <= _ROUNDING:
            break
    unfitted = tables_of(corpus, state, tokens)
    gain += fit_tables(corpus, state, priors, tokens)
    if gain > _ROUNDING - plan.slack * len(tokens):
        return gain
    set_tables(corpus, state, tokens, unfitted)
    sweep(corpus, state, priors, tokens, GIVEN, labels, 0.0, random)
    set_tables(corpus, state, tokens, tables)
    return 0.0


@compiled()
def reconfigure_each(
    corpus: Corpus,
    state: Franchise,
    priors: Priors,
    tokens: np.ndarray,
    bounds: np.ndarray,
    plan: Plan,
    random: np.random.Generator,
) -> float:
    """Reconfigure each run of `tokens` between two `bounds`, such as a document or a word."""
    gain = 0.0
    for run in np.argsort(random.random(len(bounds) - 1)):
        gain += reconfigure(
            corpus, state, priors, tokens[bounds[run] : bounds[run + 1]], plan, random
        )
    return gain


@compiled(fastmath=True)
def move_tables(
    corpus: Corpus,
    state: Franchise,
    priors: Priors,
    bounds: np.ndarray,
    log_topics: np.ndarray,
    random: np.random.Generator,
) -> float:
    """Offer each document's tokens of one topic to the other topic that suits them best.

    Args:
        bounds: (J + 1,) each document's first token.
        log_topics: (W, K) estimates, which only choose what to try.
    """
    gain, count, none = 0.0, log_topics.shape[1], np.zeros(3, np.int64)
    for j in range(len(bounds) - 1):
        for k in np.flatnonzero(state.by_document[j]):
            tokens = bounds[j] + np.flatnonzero(state.labels[bounds[j] : bounds[j + 1]] == k)
            fits = np.zeros(count, np.float32)
            for token in tokens:
                row = log_topics[corpus.words[corpus.cells[token]]]
                for other in range(count):
                    fits[other] += row[other]
            ways = corpus.stirling[:, 1]
            for other in range(count):
                n, share = state.by_document[j, other], state.served[other] / state.served[-1]
                if n and other != k:
                    fits[other] += ways[n + len(tokens)] - ways[n] - ways[len(tokens)]
                else:
                    fits[other] += np.log(priors.alpha * share + 1e-9)
            staying, fits[k] = fits[k], -1e30
            if fits.max() > staying - _SLACK:
                plan = Plan(int(fits.argmax()), 0, 0.0, none, 0, 0.0)
                gain += reconfigure(corpus, state, priors, tokens, plan, random)
    return gain
