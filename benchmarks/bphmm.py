"""The beta-process HMM on 34 recordings, and on 124 simulated ones.

python -m benchmarks.bphmm real scale --mocap mocap6.mat --extra mocap-extra.csv.gz
"""

import argparse

import numpy as np

from benchmarks.behaviours import by_sequence, dynamics, real_behaviours, recordings, simulate
from torch_spahm import hmm
from torch_spahm.datasets import read_mocap
from torch_spahm.experiments.mocap._scores import hamming_distance


def report(name, model, truth):
    """`truth` labels the first frames, which may be fewer than all."""
    states, trace = np.concatenate(model.paths), model.trace
    print(
        f"{name}: {len(states)} frames, {model.num_states} behaviours, Hamming "
        f"{hamming_distance(states[: len(truth)], truth):.3f}, {len(trace['seconds']) - 1} sweeps, "
        f"{trace['seconds'][-1]:.0f} CPU s, {np.median(np.diff(trace['seconds'])):.3f} s a sweep",
        flush=True,
    )


def real(options):
    table = read_mocap(options.mocap)
    sequences = by_sequence(table) + recordings(options.extra)
    model = hmm.fit_bphmm(sequences, "autoregressive", iterations=options.iterations)
    report("34 recordings", model, table["label"].factorize()[0])


def scale(options):
    library = [*map(dynamics, real_behaviours(options.extra))]
    print(len(library), "true behaviours")
    for count, length, sweeps in [(31, 300, 30), (62, 300, 30), (31, 1200, 30), (124, 300, None)]:
        sequences, truth = simulate(library, count, length, np.random.default_rng(0))
        model = hmm.fit_bphmm(sequences, "autoregressive", iterations=sweeps or options.iterations)
        report(f"{count} sequences", model, truth)


def main():
    studies = {study.__name__: study for study in (real, scale)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="+", choices=studies)
    parser.add_argument("--mocap", help="mocap6.mat, or its folder")
    parser.add_argument("--extra", help="a table of the 12 channels and `sequence`")
    parser.add_argument("--iterations", type=int, default=300)
    options = parser.parse_args()
    for name in options.studies:
        studies[name](options)


if __name__ == "__main__":
    main()
