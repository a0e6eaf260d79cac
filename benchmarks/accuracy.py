"""How often the matching is right, beside the authors' code, and how little the seed matters.

python -m benchmarks.accuracy [--peer CHECKOUT]
"""

import argparse

import numpy as np

from benchmarks.peer import Peer
from benchmarks.problems import CASES, OTHER_REAL_CASES
from torch_spahm import fuse

SAME_LOG_JOINT = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Peer, help="a checkout of IBM/SPAHM")
    parser.add_argument("--search-seeds", type=int, default=100)
    args = parser.parse_args()

    print("| Problem | Peer | Ours | Our worst | Seeds at the best log joint | Largest shortfall |")
    print("|---|---|---|---|---|---|")
    for case in [*CASES, *OTHER_REAL_CASES]:
        problems = [case.draw(seed=seed) for seed in range(case.seeds)]
        ours = [p.score(fuse(p.local_atoms).assignments) for p in problems]
        peer = "not run"
        if args.peer:
            peer = f"{np.mean([p.score(args.peer(p.local_atoms)) for p in problems]):.3f}"
        first = problems[0].local_atoms
        joints = np.array([fuse(first, seed=seed).log_joint for seed in range(args.search_seeds)])
        shortfall = joints.max() - joints
        print(
            f"| {case.name} | {peer} | {np.mean(ours):.3f} | {min(ours):.3f} "
            f"| {np.sum(shortfall < SAME_LOG_JOINT)} of {len(joints)} | {shortfall.max():.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
