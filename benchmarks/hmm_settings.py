"""Choose `noise_prior` and `max_frames` for fusing HMMs of motion, with no labelled recording.

python -m benchmarks.hmm_settings mocap-extra.csv.gz
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from rich.progress import track

from benchmarks.behaviours import dynamics, real_behaviours, recordings, simulate
from torch_spahm import hmm
from torch_spahm.errors import ConvergenceWarning
from torch_spahm.experiments.mocap._scores import hamming_distance

NOISE_PRIORS = (None, 2, 4, 8, 16, 32)
CAPS = (None, 25, 31.25, 50, 125, 250)


def simulated(path, seed):
    """Two subjects, whose copies of a behaviour are fitted to the two halves of its real frames."""
    random = np.random.default_rng(seed)
    halves = zip(*(np.array_split(pairs, 2) for pairs in real_behaviours(path)[:12]), strict=True)
    made = [simulate([*map(dynamics, own)], 3, 340, random, each=5) for own in halves]
    clients, truth = [own[0] for own in made], np.concatenate([own[1] for own in made])

    def score(model):
        states = [model.decode(sequence) for own in clients for sequence in own]
        return hamming_distance(np.concatenate(states), truth)

    return "Hamming distance on simulated subjects", clients, score


def recorded(path, seed):
    """Two clients with five recordings each, and the other recordings held out."""
    sequences = recordings(path)
    sequences = [sequences[i] for i in np.random.default_rng(seed).permutation(len(sequences))]

    def score(model):
        return model.score(sequences[10:]) / sum(map(len, sequences[10:]))

    return "Log likelihood a held-out real frame", [sequences[:5], sequences[5:10]], score


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("extra", help="a table of the 12 channels and `sequence`")
    path, rows = parser.parse_args().extra, []
    warnings.simplefilter("ignore", ConvergenceWarning)
    for make, seed in track([(make, seed) for make in (simulated, recorded) for seed in range(3)]):
        name, clients, score = make(path, seed)
        for weight in NOISE_PRIORS:
            models = [
                hmm.fit_hmm(own, "autoregressive", restarts=1, noise_prior=weight)
                for own in clients
            ]
            fused = {cap or "learned": hmm.fuse_models(models, max_frames=cap) for cap in CAPS}
            keys = {"score": name, "noise_prior": str(weight or "learned")}
            rows.append(
                keys | {"states": models[0].num_states} | {c: score(m) for c, m in fused.items()}
            )
    print(
        pd.DataFrame(rows).groupby(["score", "noise_prior"], sort=False).mean().round(3).to_string()
    )


if __name__ == "__main__":
    main()
