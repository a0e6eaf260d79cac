"""The HDP beside tomotopy's Gibbs sampler, gensim's online HDP and scikit-learn's LDA.

python -m benchmarks.hdp {bars,corpora,online,federated}...   # needs tomotopy and gensim
"""

import argparse
import json
import time
from functools import partial
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.decomposition import LatentDirichletAllocation

from benchmarks.corpora import BARS, SIDE, bars, real, recovered
from torch_spahm import topics
from torch_spahm.topics._documents import completion_score

SMOOTHING, BATCH, PASSES = 0.1, 256, {"20ng": 2, "nips": 5}


def timed(make):
    started = time.process_time()
    return make(), time.process_time() - started


def gibbs(counts, start, seconds, eta=SMOOTHING):
    import tomotopy

    model = tomotopy.HDPModel(initial_k=max(start, 2), alpha=1, eta=eta, gamma=1, seed=1)
    for row in np.flatnonzero(counts.sum(1)):
        own = slice(*counts.indptr[row : row + 2])
        model.add_doc(np.repeat(counts.indices[own], counts.data[own].astype(int)).astype(str))
    end = time.process_time() + seconds
    while time.process_time() < end:
        model.train(1, workers=1)
    live = [k for k in range(model.k) if model.is_live_topic(k)]
    weights = np.full((len(live), counts.shape[1]), eta)
    found = [model.get_topic_word_dist(k, normalize=False) for k in live]
    weights[:, [*map(int, model.used_vocabs)]] = found
    return weights


def mosaic(weights):
    """Tile the topics, each bar's nearest in that bar's place, and the first ten others below."""
    shares = weights / weights.sum(1, keepdims=True)
    places, matched = linear_sum_assignment(BARS @ shares.T, maximize=True)
    tiles, others = np.full((60, SIDE**2), np.nan), np.delete(shares, matched, 0)[:10]
    tiles[places], tiles[50 : 50 + len(others)] = shares[matched], others
    tiles = np.pad(
        tiles.reshape(6, 10, SIDE, SIDE), [(0, 0)] * 2 + [(1, 1)] * 2, constant_values=np.nan
    )
    return np.block([list(row) for row in tiles])


def run_bars(out):
    figure, axes = plt.subplots(2, 3, figsize=(11, 5), layout="constrained")
    for kind, column in zip(["unequal", "noisy", "bursty"], axes.T, strict=True):
        counts = bars(kind)
        for start in [1, 10, 30, 50, 100] if kind == "unequal" else [1, 100]:
            model, seconds = timed(partial(topics.HDP(start).fit, counts))
            found = {"Search": model.components_, "Gibbs": gibbs(counts, start, seconds)}
            for (name, weights), axis in zip(found.items(), column, strict=True):
                text = f"{name}, {kind}: {recovered(weights)} bars in {len(weights)} topics"
                print(f"{text}, from {start}, {seconds:.0f} s", flush=True)
                if start == 1:
                    axis.imshow(mosaic(weights), vmin=0, vmax=1 / SIDE)
                    axis.set_title(text, fontsize=10)
                    axis.axis("off")
    figure.savefig(out / "hdp-bars.png", dpi=90)


def corpus_rows(name, start):
    train, test, _ = real(name)
    if isinstance(start, int):
        model, seconds = timed(partial(topics.HDP(start).fit, train))
        found = {"Search": model.components_, "Gibbs": gibbs(train, start, seconds)}
    else:
        lda = LatentDirichletAllocation(
            start["topics"], topic_word_prior=SMOOTHING, max_iter=20, random_state=0
        )
        lda, seconds = timed(partial(lda.fit, train))
        found = {"LDA": lda.components_}
    return {
        method: {"topics": len(own), "score": completion_score(test, own), "seconds": seconds}
        for method, own in found.items()
    }


def run_corpora(out):
    """This takes long, so it keeps each fit's figures in a file, and goes on from there."""
    file = out / "hdp-corpora.json"
    rows = json.loads(file.read_text()) if file.exists() else {}
    for name, start in product(PASSES, [1, 40, 120, "told"]):
        if str(start) not in (own := rows.setdefault(name, {})):
            own[str(start)] = corpus_rows(name, own["120"]["Search"] if start == "told" else start)
            file.write_text(json.dumps(rows))
        print(name, start, own[str(start)], flush=True)
    draw_corpora(rows, out)


def draw_corpora(rows, out):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    colours = {"Search": "C0", "Gibbs": "C1", "LDA": "C2"}
    markers = {"1": "o", "40": "s", "120": "^", "told": "x"}
    for (name, starts), axis in zip(rows.items(), axes, strict=True):
        for start, found in starts.items():
            for method, row in found.items():
                label = "LDA, told the number" if start == "told" else f"{method} from {start}"
                axis.plot(
                    row["topics"], row["score"], colours[method] + markers[start], label=label
                )
        axis.set(title=name, xlabel="Topics", ylabel="Held-out log likelihood a word")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(out / "hdp-corpora.png", dpi=90)


def stream(counts, passes):
    for seed in range(passes):
        order = np.random.default_rng(seed).permutation(counts.shape[0])
        yield from (counts[rows] for rows in np.array_split(order, len(order) // BATCH))


def online(batches, total):
    model = topics.HDP(total_samples=total)
    for batch in batches:
        model.partial_fit(batch)
    return model.components_


def gensim_online(counts, passes, **settings):
    from gensim.matutils import Sparse2Corpus
    from gensim.models import HdpModel

    rows = np.random.default_rng(0).permutation(np.flatnonzero(counts.sum(1)))
    corpus, words = (
        list(Sparse2Corpus(counts[rows].T.tocsc())),
        dict(enumerate(range(counts.shape[1]))),
    )
    chunks = passes * -(-len(rows) // BATCH)
    model = HdpModel(corpus, words, max_chunks=chunks, eta=SMOOTHING, random_state=0, **settings)
    return model.m_lambda.clip(0) + SMOOTHING


def run_online(_):
    for name, passes in PASSES.items():
        train, test, _ = real(name)
        fits = {
            "ours": partial(online, stream(train, passes), train.shape[0]),
            "gensim, its defaults": partial(gensim_online, train, passes),
            "gensim, longer steps": partial(gensim_online, train, passes, kappa=0.6, tau=1),
        }
        for method, fit in fits.items():
            weights, seconds = timed(fit)
            score = completion_score(test, weights)
            print(name, method, len(weights), f"{score:.3f}, {seconds:.0f} s", flush=True)


def run_federated(_):
    """Each group's posts are halved between two of ten clients, so each has four groups."""
    train, test, groups = real("20ng")
    random = np.random.default_rng(0)
    first = random.permutation(20) % 10
    owners = np.stack([first, (first + random.integers(1, 10)) % 10])
    owners = owners[random.integers(2, size=len(groups)), groups]
    data = [train[owners == client] for client in range(10)]
    models = [topics.HDP().fit(own) for own in data]
    found = {
        "best client": max(models, key=lambda model: model.score(test)),
        "matched": topics.fuse_models(models).model,
        "refined": topics.fuse_models(models, data=data).model,
        "pooled": topics.HDP().fit(train),
    }
    every = sum(model.n_components_ for model in models)
    found["unmatched, refined"] = topics.fuse_models(models, data=data, num_atoms=every).model
    for name, model in found.items():
        weights = model.components_
        print(name, len(weights), f"{completion_score(test, weights):.3f}", flush=True)


def main():
    runs = {name[4:]: run for name, run in globals().items() if name.startswith("run_")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=runs)
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    online((bars(seed=seed, documents=30, length=30) for seed in (0, 1)), None)  # compiles
    for study in options.studies:
        runs[study](options.out)


if __name__ == "__main__":
    main()
