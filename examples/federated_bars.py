"""Fusing LDA models on the toy bars, where each client sees only some of the topics.

The 25 words are the cells of a 5 by 5 grid, and the ten true topics are its rows and columns
(Griffiths and Steyvers, 2004). Each client's documents draw on three to five of them. So the
clients' models have different numbers of topics, and different vocabularies too.

    python examples/federated_bars.py --out results/bars
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.feature_extraction.text import CountVectorizer

from torch_spahm import topics
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

GRID = np.array([[row + column for column in "12345"] for row in "abcde"])
BARS = np.concatenate([GRID, GRID.T])
NUM_CLIENTS = 6


def write_documents(bars, rng):
    """Write 100 documents of 50 words, each mostly from one or two of these bars."""
    documents = []
    for mixture in rng.dirichlet(np.full(len(bars), 0.2), size=100):
        words = BARS[rng.choice(bars, size=50, p=mixture), rng.integers(5, size=50)]
        documents.append(" ".join(words))
    return documents


def train_clients(seed):
    """Each client counts its own words and fits its own model, in the usual way."""
    rng = np.random.default_rng(seed)
    ring = rng.permutation(len(BARS))
    models, vectorizers = [], []
    for client in range(NUM_CLIENTS):
        bars = ring[(5 * client // 3 + np.arange(3 + client % 3)) % len(BARS)]
        vectorizers.append(CountVectorizer())
        counts = vectorizers[-1].fit_transform(write_documents(bars, rng))
        # Under the default, sparser prior, LDA often sticks with two bars in one topic.
        model = LatentDirichletAllocation(len(bars), doc_topic_prior=1.0, max_iter=15)
        models.append(model.set_params(random_state=seed).fit(counts))
    return models, vectorizers


def fuse_in_flower(models, vectorizers):
    """The same fusion as a Flower run: one round for the vocabulary, and one for the topics."""

    def train(context, shared):
        client = context.node_config["partition-id"]
        return topics.LDAClient(models[client], vectorizers[client])

    strategy = SPAHMStrategy(min_available_nodes=len(models), aggregator=topics.LDAAggregator())
    result = simulate(strategy, client_app(train), len(models), num_rounds=2)
    return topics.FusedLDA.from_arrays(result.arrays)


def as_grids(model, words):
    """Lay each topic's word probabilities out on the grid."""
    grids = np.zeros((len(model.components_), *GRID.shape))
    for word, weights in zip(words, model.components_.T, strict=True):
        grids[:, word == GRID] = weights[:, None]
    return grids / grids.sum((1, 2), keepdims=True)


def draw(rows):
    """Draw each model's topics, with each in the column of the global topic that it became."""
    width = len(rows["fused"][0])
    figure = Figure(figsize=(1 + 0.6 * width, 0.6 * len(rows)), layout="constrained")
    panels = figure.subplots(
        len(rows), width, squeeze=False, subplot_kw={"xticks": [], "yticks": []}
    )
    for line, (name, (grids, columns)) in zip(panels, rows.items(), strict=True):
        for column, axes in enumerate(line):
            axes.set_frame_on(column in columns)
        for grid, column in zip(grids, columns, strict=True):
            line[column].imshow(grid, cmap="Blues", vmin=0, vmax=0.25)
        line[0].set_ylabel(name, rotation=0, ha="right", va="center")
    figure.align_ylabels()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results/bars"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    models, vectorizers = train_clients(arguments.seed)
    fused = topics.fuse_models(models, vocabularies=vectorizers)
    for words, count in zip(fused.top_words(5), fused.counts, strict=True):
        print(f"{' '.join(sorted(words))}   held by {count}")
    found = {frozenset(words) for words in fused.top_words(5)}
    recovered = sum(frozenset(bar) in found for bar in BARS)
    print(f"Recovered {recovered} of {len(BARS)} bars, in {len(fused.counts)} topics.")

    # `fused.model` is an ordinary LDA model over the words of all the clients.
    counts = CountVectorizer(vocabulary=fused.vocabulary).transform(["a1 a2 a3 a4 a5 a2 a4"])
    print(f"A document from the top row has the topics {fused.model.transform(counts)[0].round(2)}")

    print(f"Through Flower: {len(fuse_in_flower(models, vectorizers).counts)} topics.")

    rows = {
        f"client {j}": (
            as_grids(model, vectorizers[j].get_feature_names_out()),
            fused.assignments[j],
        )
        for j, model in enumerate(models)
    }
    rows["fused"] = as_grids(fused.model, fused.vocabulary), range(len(fused.counts))
    arguments.out.mkdir(parents=True, exist_ok=True)
    draw(rows).savefig(arguments.out / "bars.png")


if __name__ == "__main__":
    main()
