"""The compiled loops that change a franchise in place. Each returns its gain in the log joint."""

import numpy as np

from torch_spahm._compiled import compiled
from torch_spahm.topics._hdp.franchise import Corpus, Franchise, Priors

GIVEN, SAMPLE, BEST = range(3)
"""How a token's topic is chosen: as listed, by the conditional CRP, or to raise the log joint."""


@compiled(fastmath=True, error_model="numpy")
def sweep(
    corpus: Corpus,
    state: Franchise,
    priors: Priors,
    tokens: np.ndarray,
    rule: int,
    choices: np.ndarray,
    spread: float,
    random: np.random.Generator,
) -> float:
    """Give each of `tokens`, which are in order, a topic.

    Args:
        choices: Under `GIVEN`, each token's topic, or -1 for none. Otherwise the first topic that
            may be chosen, one past the last, and one among them that may not.
        spread: What a sampler adds to each of a document's counts, so that it mixes faster.
    """
    cells, starts, documents, words, _, joining = corpus
    labels, by_word, by_document, tables, sizes, served = state
    alpha, gamma, smoothing = priors
    total, smooth = len(by_word) * smoothing, np.float32(smoothing)
    first, last, banned = (0, 0, 0) if rule == GIVEN else (choices[0], choices[1], choices[2])
    repeats = np.zeros(len(sizes), np.int32)  # of each topic in the present cell
    pulls, odds = np.zeros(len(sizes), np.float32), np.zeros(len(sizes), np.float32)

    def new_table(k: int) -> float:
        return alpha * (served[k] if served[k] else gamma) / (served[-1] + gamma)

    def table(j: int, k: int) -> float:
        if tables[j, k]:
            return joining[by_document[j, k], tables[j, k]]
        return alpha * (served[k] if served[k] else gamma) / (served[-1] + gamma)

    def pull(j: int, k: int) -> float:
        """The part of a topic's odds that is the same for all of a document's words."""
        weight = alpha * (served[k] if served[k] else gamma) / (served[-1] + gamma)
        if rule == SAMPLE:
            weight += by_document[j, k] + spread
        elif tables[j, k]:
            weight = joining[by_document[j, k], tables[j, k]] / (repeats[k] + 1)
        return weight / (sizes[k] + total) * (k != banned)

    def word(w: int, k: int) -> float:
        return (by_word[w, k] + smoothing) / (sizes[k] + total) / (repeats[k] + 1)

    gain, cell, j, w = 0.0, -1, -1, -1
    for place, token in enumerate(tokens):
        if cells[token] != cell:
            for other in range(starts[cell] if cell >= 0 else 0, starts[cell + 1]):
                k = labels[other]
                if k >= 0 and repeats[k]:
                    repeats[k] = 0
                    pulls[k] = pull(j, k)
            cell = cells[token]
            if documents[cell] != j:
                j = documents[cell]
                for k in range(first, last):
                    pulls[k] = pull(j, k)
            w = words[cell]
            for other in range(starts[cell], starts[cell + 1]):
                k = labels[other]
                if k >= 0:
                    repeats[k] += 1
                    pulls[k] = pull(j, k)

        old, before, closes = labels[token], 1.0, False
        if old >= 0:
            closes = by_document[j, old] == tables[j, old]
            if rule == BEST and closes and tables[j, old] > 1:
                continue  # staying would not be among its choices
            by_word[w, old] -= 1
            by_document[j, old] -= 1
            sizes[old] -= 1
            repeats[old] -= 1
            if closes:
                tables[j, old] -= 1
                served[old] -= 1
                served[-1] -= 1
            before = word(w, old) * (new_table(old) if closes else table(j, old))
            pulls[old] = pull(j, old)

        new = choices[place] if rule == GIVEN else old
        if rule != GIVEN:
            better: int | np.int32
            summed, better, bar = np.float32(0), 0, np.float32(before * 1.0001)
            for u in range(np.uint64(first), np.uint64(last)):  # unsigned, so that it vectorises
                value = pulls[u] * (np.float32(by_word[w, u]) + smooth)
                odds[u] = value
                summed += value
                better += np.int32(value > bar)
            if rule == SAMPLE:
                left = random.random() * summed
                if first <= old < last:  # it is often the one, which saves the scan
                    left -= odds[old]
                    odds[old] = 0
                for k in range(first, last):
                    if left < 0:
                        break
                    if odds[k] > 0:
                        new, left = k, left - odds[k]
            elif better:
                best = first + int(odds[first:last].argmax())
                new = best if word(w, best) * table(j, best) > before else old

        labels[token] = new
        if new != old or closes:
            gain += np.log((word(w, new) * table(j, new) if new >= 0 else 1.0) / before)
        if new >= 0:
            if tables[j, new] == 0:
                tables[j, new] = 1
                served[new] += 1
                served[-1] += 1
            by_word[w, new] += 1
            by_document[j, new] += 1
            sizes[new] += 1
            repeats[new] += 1
            pulls[new] = pull(j, new)
    return gain


@compiled()
def fit_tables(corpus: Corpus, state: Franchise, priors: Priors, tokens: np.ndarray) -> float:
    """Merge and open tables of these tokens' documents and topics, for as long as that helps."""
    cells, documents, stirling = corpus.cells, corpus.documents, corpus.stirling
    labels, _, by_document, tables, _, served = state
    gain, seen = 0.0, np.full(len(served), -1)
    for token in tokens:
        j, k = documents[cells[token]], labels[token]
        if seen[k] == j:
            continue
        seen[k], n = j, by_document[j, k]
        for step in (1, -1):
            while 1 <= tables[j, k] + step <= min(n, stirling.shape[1] - 1):
                m, fewer = tables[j, k] + step, min(step, 0)
                rate = priors.alpha * (served[k] + fewer) / (served[-1] + fewer + priors.gamma)
                change = stirling[n, m] - stirling[n, m - step] + step * np.log(rate)
                if change <= 1e-12:
                    break
                gain, tables[j, k] = gain + change, m
                served[k] += step
                served[-1] += step
    return gain


@compiled()
def tables_of(corpus: Corpus, state: Franchise, tokens: np.ndarray) -> np.ndarray:
    counts = np.empty(len(tokens), np.int32)
    for place, token in enumerate(tokens):
        counts[place] = state.tables[corpus.documents[corpus.cells[token]], state.labels[token]]
    return counts


@compiled()
def set_tables(corpus: Corpus, state: Franchise, tokens: np.ndarray, counts: np.ndarray) -> None:
    for place, token in enumerate(tokens):
        j, k = corpus.documents[corpus.cells[token]], state.labels[token]
        state.served[k] += counts[place] - state.tables[j, k]
        state.served[-1] += counts[place] - state.tables[j, k]
        state.tables[j, k] = counts[place]
