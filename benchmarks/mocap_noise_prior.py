"""How `noise_prior` sets the number of states on the motion-capture data. No label is used.

Each subject's model is fitted to two of their sequences and scores the third, in turn.

    python benchmarks/mocap_noise_prior.py mocap6.mat
"""

import argparse

import numpy as np

from torch_spahm import hmm
from torch_spahm.datasets import read_mocap

CANDIDATES = (None, 2, 4, 8, 16)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="mocap6.mat, or a folder that holds it")
    table = read_mocap(parser.parse_args().data).drop(columns=["label", "action"])
    subjects = [
        [rows.select_dtypes("number").to_numpy() for _, rows in own.groupby("sequence")]
        for _, own in table.groupby("subject")
    ]
    print("noise_prior  states  held-out log likelihood a frame")
    for noise_prior in CANDIDATES:
        total, sizes = 0.0, []
        for sequences in subjects:
            for held_out in sequences:
                others = [each for each in sequences if each is not held_out]
                model = hmm.fit_hmm(others, "autoregressive", restarts=1, noise_prior=noise_prior)
                total += model.score(held_out)
                sizes.append(model.num_states)
        name = noise_prior or "learned"
        print(f"{name:>11}  {np.mean(sizes):6.1f}  {total / len(table):8.2f}", flush=True)


if __name__ == "__main__":
    main()
