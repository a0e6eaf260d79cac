"""Image segmentation on the Berkeley photographs, beside mean field and simpler methods.

python -m benchmarks.segments edges                  # fits EDGE_WEIGHTS on train
python -m benchmarks.segments tune METHOD...         # chooses settings on train
python -m benchmarks.segments compare                # reports on val
python -m benchmarks.segments seeds                  # five seeds an image, on val

TORCH_SPAHM_DATA names a folder with bsds/{train,val}/ID.jpg, each beside an ID.npz whose `segs`,
(people, H, W), are the segmentations that the Berkeley study's subjects drew.
"""

import argparse
import itertools
import os
import time
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import entropy, sem
from skimage.io import imread
from skimage.segmentation import felzenszwalb
from sklearn.linear_model import LogisticRegression

from torch_spahm.segments import segment
from torch_spahm.segments._image import read
from torch_spahm.segments._mean_field import mean_field
from torch_spahm.segments._model import Model, Settings, edge_probabilities
from torch_spahm.segments._search import search
from torch_spahm.segments._superpixels import superpixels

LEAST_GAIN = 0.003


class Photograph:
    def __init__(self, path):
        self.image, self.drawn = imread(path), np.load(path.with_suffix(".npz"))["segs"]

    @cached_property
    def parts(self):
        return superpixels(read(self.image)[0])

    @cached_property
    def overlaps(self):
        return self.count(self.parts.index)

    def count(self, labels):
        """For each person, the pixels that each of our regions shares with each of theirs."""
        return [
            np.bincount(
                (labels * width + own).ravel(), minlength=(labels.max() + 1) * width
            ).reshape(-1, width)
            for own in self.drawn.astype(int)
            for width in [own.max() + 1]
        ]

    def score(self, labels):
        """Return the PRI, the VI in bits and the segments, for labels of pixels or superpixels."""
        if labels.ndim == 2:
            tables = self.count(labels)
        else:
            pieces = self.parts.pieces(labels)
            tables = [np.eye(pieces.max() + 1)[pieces].T @ own for own in self.overlaps]
        return *np.mean([agreement(table) for table in tables], axis=0), len(tables[0])


def agreement(table):
    """Return the Rand index and the variation of information of a contingency table."""
    total, margins = table.sum(), (table.sum(0), table.sum(1), table.ravel())
    squares = [np.square(counts).sum() for counts in margins]
    entropies = [entropy(counts, base=2) for counts in margins]
    return 1 - np.dot(squares, [1, 1, -2]) / (total * (total - 1)), np.dot(entropies, [-1, -1, 2])


@cache
def photographs(split):
    folder = Path(os.environ["TORCH_SPAHM_DATA"]) / "bsds" / split
    return [Photograph(path) for path in sorted(folder.glob("*.jpg"))]


def edges():
    train = photographs("train")
    cues = np.concatenate([photo.parts.cues for photo in train])
    apart = np.concatenate(
        [
            np.mean([np.not_equal(*own.argmax(1)[photo.parts.pairs]) for own in photo.overlaps], 0)
            for photo in train
        ]
    )
    fit = LogisticRegression(C=np.inf, solver="newton-cholesky")
    fit.fit(np.r_[cues, cues], np.repeat([1, 0], len(cues)), np.r_[apart, 1 - apart])
    print("EDGE_WEIGHTS, EDGE_BIAS =", fit.coef_[0].round(2), fit.intercept_.round(2))


def agglomerate(photo, threshold):
    """Join the two regions whose border is on average least like an edge, up to `threshold`."""
    parts = photo.parts
    lengths = parts.graph(parts.lengths).toarray().astype(float)
    sums = parts.graph(parts.lengths * edge_probabilities(parts)).toarray()
    labels = np.arange(len(sums))
    means = np.divide(sums, lengths, out=np.full_like(sums, np.inf), where=lengths > 0)
    while means.min() < threshold:
        kept, gone = np.unravel_index(means.argmin(), means.shape)
        labels[labels == gone] = kept
        for table in (lengths, sums):
            table[kept] = table[:, kept] = table[kept] + table[gone]
            table[gone] = table[:, gone] = table[kept, kept] = 0
        means[gone] = means[:, gone] = np.inf
        touching = lengths[kept] > 0
        means[kept, touching] = means[touching, kept] = (
            sums[kept, touching] / lengths[kept, touching]
        )
    return labels


def layers(photo, how, seed=0, **settings):
    """Return the labels from a start and an inference, such as "random, search"."""
    model, random = Model(photo.parts, Settings(**settings)), np.random.default_rng(seed)
    labels = model.random_start(random) if "random" in how else model.start()
    if "mean field" in how:
        labels = mean_field(model, labels)
    if "search" in how:
        labels = search(model, labels, random)
    return labels


class Method(NamedTuple):
    """Tuning begins at `start`, and multiplies or divides each of those settings by its step.

    It ended at `chosen`, where the layered methods list only what differs from `Settings`.
    """

    run: Callable
    start: dict
    steps: dict
    chosen: dict


METHODS = {
    "search": Method(
        partial(layers, how="search"),
        {"power": 0.04, "reach": 2000.0, "noise": 0.03, "barrier": 45.0, "rank": 19,
         "colour_draws": 20.0, "texture_draws": 15.0, "strength": 20.0, "layers": 14},
        {"power": 1.3, "reach": 1.6, "noise": 2, "barrier": 1.4, "rank": 1.4,
         "colour_draws": 1.5, "texture_draws": 1.5, "strength": 2, "layers": 1.5},
        chosen={},
    ),
    "felzenszwalb": Method(
        lambda photo, **settings: felzenszwalb(photo.image, **settings),
        {"scale": 300.0, "sigma": 0.8, "min_size": 2000},
        {"scale": 1.4, "sigma": 1.4, "min_size": 1.5},
        chosen={"scale": 420.0, "sigma": 0.8, "min_size": 1333},
    ),
    "agglomerative": Method(
        agglomerate, {"threshold": 0.2}, {"threshold": 1.1}, chosen={"threshold": 0.2}
    ),
    "start": Method(
        partial(layers, how="start"),
        {"layers": 10, "reach": 2000.0, "barrier": 45.0},
        {"layers": 1.3, "reach": 2, "barrier": 1.4},
        chosen={"layers": 13, "reach": 1000.0},
    ),
    "mean-field": Method(
        partial(layers, how="random, mean field"),
        {"layers": 14, "power": 0.04, "noise": 0.03},
        {"layers": 1.5, "power": 2, "noise": 3},
        chosen={"noise": 0.27},
    ),
}  # fmt: skip


def tune(name):
    """Change one setting at a time while PRI - VI / 10 on train rises by more than LEAST_GAIN."""
    method = METHODS[name]

    @cache
    def merit(*values):
        settings = dict(zip(method.start, values, strict=True))
        scores = [photo.score(method.run(photo, **settings)) for photo in photographs("train")]
        pri, vi, _ = np.mean(scores, axis=0)
        print(f"{name} {settings}: PRI {pri:.3f}, VI {vi:.3f}", flush=True)
        return pri - vi / 10

    best, before = method.start, None
    while best != before:
        before = best
        for key, step in method.steps.items():
            for factor in (step, 1 / step):
                origin = best
                while True:
                    value = best[key] * factor
                    value = round(value) if isinstance(best[key], int) else float(f"{value:.2g}")
                    trial = best | {key: value}
                    if merit(*trial.values()) <= merit(*best.values()) + LEAST_GAIN:
                        break
                    best = trial
                if best is not origin:
                    break
    print(f"{name} chose {best}, of {merit.cache_info().currsize} tried.")


def compare(photos):
    """Print each method's means, and its gap to `segment` with a standard error over images."""
    segment(photos[0].image[:32, :32])  # compiles
    runs = {"segment": lambda photo: segment(photo.image)}
    for name in ("felzenszwalb", "agglomerative", "start"):
        runs[name] = partial(METHODS[name].run, **METHODS[name].chosen)
    runs["mean field from the start"] = partial(layers, how="mean field", **METHODS["start"].chosen)
    runs["one segment"] = lambda photo: np.zeros(photo.image.shape[:2], int)
    results = {}
    for name, run in runs.items():
        rows = []
        for photo in photos:
            assert photo.overlaps  # superpixels are timed only within `segment`
            started = time.process_time()
            labels = run(photo)
            seconds = time.process_time() - started
            rows.append((*photo.score(labels), seconds))
        results[name] = rows = np.array(rows)
        gaps = rows - results["segment"]
        print(
            f"{name}: PRI, VI, segments, seconds {rows.mean(0).round(3)}, "
            f"slowest {rows[:, 3].max():.1f} s, gaps {gaps.mean(0)[:2].round(3)} "
            f"± {sem(gaps)[:2].round(3)}",
            flush=True,
        )


def seeds(photos):
    """Print the means over images of each image's worst and best of five seeds."""
    runs = {
        "search": ("search", {}),
        "search, random starts": ("random, search", {}),
        "mean field, random starts": ("random, mean field", {}),
        "mean field, its own settings": ("random, mean field", METHODS["mean-field"].chosen),
    }
    worsts = {}
    for name, (how, settings) in runs.items():
        rows = []
        for photo in photos:
            judge = Model(photo.parts, Settings())
            for seed in range(5):
                labels = layers(photo, how, seed, **settings)
                pri, vi, _ = photo.score(labels)
                rows.append((pri, -vi, judge.log_joint(labels)))
        table = np.reshape(rows, (len(photos), 5, 3))
        worsts[name], best = table.min(1), table.max(1).mean(0).round(3)
        print(f"{name}: PRI, -VI, log joint: worst {worsts[name].mean(0).round(3)}, best {best}")
    for ours, theirs in itertools.product([*runs][:2], [*runs][2:]):
        gaps = worsts[ours] - worsts[theirs]
        print(
            f"Worst of {ours}, less that of {theirs}: {gaps.mean(0).round(3)} ± "
            f"{sem(gaps).round(3)}, better on {(gaps > 0).sum(0)} of {len(photos)} images"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("edges")
    commands.add_parser("tune").add_argument("methods", nargs="+", choices=METHODS)
    for name in ("compare", "seeds"):
        report = commands.add_parser(name)
        report.add_argument("--split", default="val", choices=["train", "val"])
        report.add_argument("--every", type=int, default=1, help="take only every nth image")
    arguments = parser.parse_args()
    np.set_printoptions(suppress=True)
    if arguments.command == "edges":
        edges()
    elif arguments.command == "tune":
        for name in arguments.methods:
            tune(name)
    else:
        photos = photographs(arguments.split)[:: arguments.every]
        {"compare": compare, "seeds": seeds}[arguments.command](photos)


if __name__ == "__main__":
    main()
