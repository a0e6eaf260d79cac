"""`fuse` with its defaults and the authors' code, timed side by side.

python -m benchmarks.speed --peer CHECKOUT [--simulated] [--device cuda]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median

import numpy as np

from benchmarks.peer import Peer
from benchmarks.problems import kmeans_centres, real_atoms, simulated, standardised
from torch_spahm import fuse

REAL_SETS = ["noaa", "topics", "neurons", "centres"]
SHAPES = [(20, 50, 50, 1), (100, 200, 50, 1), (50, 300, 8, 1, 1 / 6), (1000, 100, 16, 1)]
TURN_SECONDS = 0.5


def side_by_side(
    *runs: Callable[[], list], turns: int, clock: Callable[[], float]
) -> tuple[list[float], list[list]]:
    """Return each run's median time and its result. Turns spread slow spells over all."""
    times: list[list[float]] = [[] for _ in runs]
    results: list[list] = [[] for _ in runs]
    for _ in range(turns):
        for index, run in enumerate(runs):
            deadline = clock() + TURN_SECONDS
            while (start := clock()) < deadline:
                results[index] = run()
                times[index].append(clock() - start)
    return [median(own) for own in times], results


def ours(local_atoms: list[np.ndarray], device: str) -> list:
    return [assignment.cpu() for assignment in fuse(local_atoms, device=device).assignments]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Peer, required=True, help="a checkout of IBM/SPAHM")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--simulated", action="store_true", help="in place of the real atoms")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    ours(simulated(*SHAPES[0]).local_atoms, args.device)  # loads the compiled loops

    print("| Atoms | Peer | Ours | Ratio | Global atoms, peer / ours |")
    print("|---|--:|--:|--:|--:|")
    ratios = []
    for name in SHAPES if args.simulated else REAL_SETS:
        if args.simulated:
            atoms = simulated(*name).local_atoms
        else:
            atoms = kmeans_centres() if name == "centres" else real_atoms(name)
        # The peer starts from unit variances, so it is given columns that suit them.
        peer = partial(args.peer, atoms if args.simulated else standardised(atoms))
        runs = peer, partial(ours, atoms, args.device)
        (peer_time, our_time), results = side_by_side(*runs, turns=args.turns, clock=clock)
        counts = " / ".join(str(len(np.unique(np.concatenate(each)))) for each in results)
        ratios.append(peer_time / our_time)
        label = name[:4] if args.simulated else name
        print(
            f"| {label} | {peer_time:.2f} s | {our_time:.3f} s | {ratios[-1]:.1f} | {counts} |",
            flush=True,
        )
    print(f"| Geometric mean | | | {geometric_mean(ratios):.1f} | |")


if __name__ == "__main__":
    main()
