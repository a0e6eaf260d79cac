"""Calibrate image segmentation on the Berkeley photographs, and cross-validate it.

python -m benchmarks.segments [--cache results/segments]

Five folds cover all the images. Each is scored with the regression of edges and the candidate
settings that the other four choose, and so is `felzenszwalb`. The last lines give what all the
images choose, which are the defaults. The other rows are parts of `segment`, at those defaults.

TORCH_SPAHM_DATA names a folder with bsds/{train,val}/ID.jpg, each beside an ID.npz whose `segs`,
(people, H, W), are the segmentations that the Berkeley study's subjects drew.
"""

import argparse
from functools import partial
from itertools import product

import numpy as np
from joblib import Memory
from rich.progress import track
from scipy.stats import entropy, sem
from skimage.io import imread
from skimage.segmentation import felzenszwalb
from sklearn.linear_model import LogisticRegression

from benchmarks.problems import data_folder
from torch_spahm.segments._decision import BIT, decide, local_optima
from torch_spahm.segments._image import read
from torch_spahm.segments._mean_field import mean_field
from torch_spahm.segments._model import Model, Settings
from torch_spahm.segments._superpixels import superpixels

FOLDS = 5
CANDIDATES = [
    {"power": 0.03, "adaptation": 0.6, "searches": 3},
    {"power": 0.03, "adaptation": 0.75, "searches": 2},
    {"power": 0.02, "adaptation": 0.75, "searches": 2},
    {"power": 0.03, "adaptation": 0.5, "searches": 2},
]
PAIR_WEIGHTS = [(-1.5, -2.5, 1.7), (-2.4, -1.8, 1.8)]
FELZENSZWALB = [{"scale": s, "min_size": m} for s, m in [(420, 1333), (300, 1333), (210, 3000)]]


def overlaps(path, labels):
    """For each person, the pixels that each of our regions, (H, W), shares with each of theirs."""
    tables = []
    for own in np.load(path.with_suffix(".npz"))["segs"].astype(int):
        shape = labels.max() + 1, own.max() + 1
        cells = np.ravel_multi_index((labels, own), shape).ravel()
        tables.append(np.bincount(cells, minlength=np.prod(shape)).reshape(shape))
    return tables


def agreement(tables):
    """Return the mean Rand index and variation of information in bits, and our segments."""
    rows = []
    for table in tables:
        total, margins = table.sum(), (table.sum(0), table.sum(1), table.ravel())
        parted = np.dot([np.square(counts).sum() for counts in margins], [1, 1, -2])
        entropies = [entropy(counts, base=2) for counts in margins]
        rows.append((1 - parted / (total * (total - 1)), np.dot(entropies, [-1, -1, 2])))
    return *np.mean(rows, axis=0), len(tables[0])


def prepare(path):
    parts = superpixels(read(imread(path))[0])
    return parts, overlaps(path, parts.index)


def optima_of(parts, settings):
    return local_optima(Model(parts, settings), settings.searches, seed=0)


def graph_based(path, settings):
    return agreement(overlaps(path, felzenszwalb(imread(path), **settings)))


def regress(cues, shares):
    """Return the weights, and then the bias, of a logistic regression on shares of the people."""
    x, y = np.concatenate(cues), np.concatenate(shares)
    fit = LogisticRegression(C=np.inf, solver="newton-cholesky")
    fit.fit(np.r_[x, x], np.repeat([1, 0], len(x)), np.r_[y, 1 - y])
    return tuple(np.r_[fit.coef_[0], fit.intercept_].round(2).tolist())


def held_out(fit, *columns):
    """For each image, fit on the images of the other folds."""
    images = range(len(columns[0]))
    rests = ([i for i in images if i % FOLDS != fold] for fold in range(FOLDS))
    fits = [fit(*([column[i] for i in rest] for column in columns)) for rest in rests]
    return [fits[i % FOLDS] for i in images]


def choose(scores):
    """Return the best of the candidates, given (images, candidates, 3) of `agreement`."""
    return int((np.mean(scores, axis=0) @ [1, -BIT, 0]).argmax())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", help="keeps superpixels and searches; empty it if they change")
    cached = Memory(parser.parse_args().cache, verbose=0).cache
    paths = sorted((data_folder() / "bsds").glob("*/*.jpg"))
    parts, tables = zip(*map(cached(prepare), track(paths, "Superpixels")), strict=True)
    drawn = [np.stack([table.argmax(1) for table in own], axis=1) for own in tables]
    cut = [np.not_equal(*d[p.pairs]).mean(1) for d, p in zip(drawn, parts, strict=True)]
    edge_weights = held_out(regress, [own.cues for own in parts], cut)

    def score(i, labels):
        members = np.eye(len(labels))[pieces := parts[i].pieces(labels), : pieces.max() + 1]
        return agreement([members.T @ table for table in tables[i]])

    def scores(labels):
        return [score(*own) for own in enumerate(labels)]

    results = {"segment": []}
    for candidate in track(CANDIDATES, "Searching"):
        settings = [Settings(own, **candidate) for own in edge_weights]
        models, optima = [*map(Model, parts, settings)], [*map(cached(optima_of), parts, settings)]
        for weights in PAIR_WEIGHTS:
            results["segment"].append(scores(map(partial(decide, weights=weights), models, optima)))
            print(candidate, weights, np.mean(results["segment"][-1], axis=0).round(3))
        if candidate is CANDIDATES[0]:
            likeliest = (max(own, key=m.log_joint) for m, own in zip(models, optima, strict=True))
            results["The likeliest partition"] = [scores(likeliest)]
            results["The search's start"] = [scores(map(Model.start, models))]
            results["Mean field"] = [scores(mean_field(model, model.start()) for model in models)]
    results["felzenszwalb"] = [
        [*map(partial(cached(graph_based), settings=own), paths)] for own in track(FELZENSZWALB)
    ]
    results["One segment"] = [scores(np.zeros(len(own), int) for own in drawn)]

    ours = None
    for name, table in results.items():
        table = np.swapaxes(table, 0, 1)
        rows = table[np.arange(len(paths)), held_out(choose, table)]
        ours = rows if ours is None else ours
        errors = sem(rows - ours)[:2].round(3)
        print(f"{name}: PRI, VI, segments {rows.mean(0).round(3)}; the gaps' errors {errors}")
    best = [*product(CANDIDATES, PAIR_WEIGHTS)][choose(np.swapaxes(results["segment"], 0, 1))]
    print(f"All the images choose {best},")
    print(f"edge_weights={regress([own.cues for own in parts], cut)}")


if __name__ == "__main__":
    main()
