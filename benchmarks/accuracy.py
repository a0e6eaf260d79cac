"""How often the matching is right, beside the authors' code.

python -m benchmarks.accuracy [--peer CHECKOUT] [--held-out]
"""

import argparse

import numpy as np

from benchmarks.peer import Peer
from benchmarks.problems import CASES, HELD_OUT_CASES, OTHER_REAL_CASES
from torch_spahm import fuse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Peer, help="a checkout of IBM/SPAHM")
    parser.add_argument("--restarts", type=int, default=0)
    parser.add_argument("--held-out", action="store_true", help="the sets in TORCH_SPAHM_DATA")
    args = parser.parse_args()

    print("| Problem | Peer | Ours | Our worst draw |")
    print("|---|--:|--:|--:|")
    for case in HELD_OUT_CASES if args.held_out else [*CASES, *OTHER_REAL_CASES]:
        problems = [case.draw(seed=seed) for seed in range(case.seeds)]
        ours = [p.score(fuse(p.local_atoms, restarts=args.restarts).assignments) for p in problems]
        peer = "not run"
        if args.peer:
            peer = f"{np.mean([p.score(args.peer(p.local_atoms)) for p in problems]):.3f}"
        print(f"| {case.name} | {peer} | {np.mean(ours):.3f} | {min(ours):.3f} |", flush=True)


if __name__ == "__main__":
    main()
