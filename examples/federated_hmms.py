"""Three sites each see some of a machine's five regimes. Their fused HMM knows all five.

Each site fits an HMM to its own two-channel recordings, without being told how many regimes there
are. Site 0's "state 1" is not site 1's, and they have different numbers of states, so their models
cannot be averaged. We fuse them, first in plain Python and then through Flower.

    python examples/federated_hmms.py --out results/hmms
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.metrics import adjusted_rand_score

from torch_spahm import hmm
from torch_spahm.plots import plot_segmentations
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

REGIMES = {"idle": (0, 0), "warm-up": (5, 0), "cutting": (5, 5), "drilling": (0, 5), "jam": (9, 9)}
SEEN_AT_SITE = [[0, 1, 2], [0, 2, 3, 4], [0, 1, 3]]


def record(regimes, rng):
    """Go through the regimes in a random order, twice. Return the frames and the true path."""
    visits = np.concatenate([rng.permutation(regimes) for _ in range(2)])
    path = np.repeat(visits, rng.integers(10, 30, len(visits)))
    return np.array(list(REGIMES.values()))[path] + rng.normal(size=(len(path), 2)), path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results/hmms"))
    out = parser.parse_args().out
    rng = np.random.default_rng(0)

    # Each site fits its own model to a list of (frames, channels) sequences.
    models = [hmm.fit_hmm([record(seen, rng)[0] for _ in range(2)]) for seen in SEEN_AT_SITE]

    # Fusing needs the models alone. `assignments` says what became of each site's states.
    fused = hmm.fuse_models(models)
    print(f"{[model.num_states for model in models]} local states became {fused.num_states}.")
    print(f"Those of site 0 are now numbers {fused.assignments[0].tolist()}.")

    # The same through Flower. A real client would fit its model inside `train`.
    def train(context, shared):
        return hmm.HMMClient(models[context.node_config["partition-id"]])

    strategy = SPAHMStrategy(aggregator=hmm.HMMAggregator(), min_available_nodes=len(models))
    result = simulate(strategy, client_app(train), len(models))
    print(f"Through Flower: {hmm.FusedHMM.from_arrays(result.arrays)}")

    # Only the fused model can follow a new recording that goes through every regime.
    frames, truth = record(range(len(REGIMES)), rng)
    strips = {"truth": truth}
    print(f"\n{'model':8}{'ARI':>6}{'log likelihood a frame':>25}")
    for name, model in {**{f"site {j}": m for j, m in enumerate(models)}, "fused": fused}.items():
        path = model.decode(frames)
        ari, score = adjusted_rand_score(truth, path), model.score(frames) / len(frames)
        print(f"{name:8}{ari:6.2f}{score:25.2f}")
        # For the picture, each state takes the colour of the regime nearest to its mean.
        distances = np.linalg.norm(model.means.numpy()[:, None] - list(REGIMES.values()), axis=2)
        strips[name] = distances.argmin(1)[path]

    out.mkdir(parents=True, exist_ok=True)
    fused.save(out / "fused.safetensors")  # hmm.FusedHMM.load reads it back
    plot_segmentations({"A new recording": strips}, list(REGIMES)).savefig(out / "regimes.png")


if __name__ == "__main__":
    main()
