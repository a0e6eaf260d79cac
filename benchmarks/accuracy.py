"""How often the matching is right, beside the authors' code.

python -m benchmarks.accuracy [--peer CHECKOUT] [--held-out] [--device cuda]
"""

import argparse

import numpy as np

from benchmarks.peer import Peer
from benchmarks.problems import CASES, HELD_OUT_CASES, OTHER_REAL_CASES, Problem, with_tensors
from torch_spahm import fuse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Peer, help="a checkout of IBM/SPAHM")
    parser.add_argument("--restarts", type=int, default=0)
    parser.add_argument("--held-out", action="store_true", help="the sets in TORCH_SPAHM_DATA")
    parser.add_argument("--device", default="cpu", help="of the path in torch")
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()

    def score(problem: Problem, device: str) -> float:
        found = fuse(problem.local_atoms, restarts=args.restarts, device=device).assignments
        return problem.score([own.cpu() for own in found])

    print("| Problem | Peer | Ours | Our worst draw | Path in torch |")
    print("|---|--:|--:|--:|--:|")
    for case in HELD_OUT_CASES if args.held_out else [*CASES, *OTHER_REAL_CASES]:
        problems = [case.draw(seed=args.first_seed + seed) for seed in range(case.seeds)]
        ours = [score(problem, "cpu") for problem in problems]
        with with_tensors():
            in_torch = np.mean([score(problem, args.device) for problem in problems])
        peer = "not run"
        if args.peer:
            peer = f"{np.mean([p.score(args.peer(p.local_atoms)) for p in problems]):.3f}"
        scores = " | ".join(f"{each:.3f}" for each in (np.mean(ours), min(ours), in_torch))
        print(f"| {case.name} | {peer} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
