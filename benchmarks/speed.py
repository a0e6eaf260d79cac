"""`fuse` with its defaults and the authors' code, timed side by side.

python -m benchmarks.speed --peer CHECKOUT [--device cuda]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median

import numpy as np

from benchmarks.peer import SWEEPS, Peer
from benchmarks.problems import Problem, simulated
from torch_spahm import fuse

SHAPES = [(20, 50, 50, 1), (100, 200, 50, 1), (50, 300, 8, 1, 1 / 6), (1000, 100, 16, 1)]
TURNS = 3
TURN_SECONDS = 0.5


def side_by_side(*runs: Callable[[], object]) -> list[float]:
    """Return each run's median time. They take turns, so a machine's slow spells hit all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(TURNS):
        for run, own in zip(runs, times, strict=True):
            deadline = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < deadline:
                run()
                own.append(time.perf_counter() - start)
    return [median(own) for own in times]


def fewest_sweeps(peer: Peer, local_atoms: list[np.ndarray], final: list) -> int:
    """Return the fewest sweeps after which the peer has the partition that it ends with."""
    ending = Problem(local_atoms, final)
    return next((n for n in range(SWEEPS) if ending.score(peer(local_atoms, n)) == 1), SWEEPS)


def ours(local_atoms: list[np.ndarray], device: str) -> list:
    return [assignment.cpu() for assignment in fuse(local_atoms, device=device).assignments]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Peer, required=True, help="a checkout of IBM/SPAHM")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    print(
        "| Shape | Peer | Ours | Ratio | Peer's fewest sweeps | Ratio to that | ARI, peer / ours |"
    )
    print("|---|---|---|---|---|---|---|")
    ratios = []
    for shape in SHAPES:
        problem = simulated(*shape)
        atoms = problem.local_atoms
        theirs, found = args.peer(atoms), ours(atoms, args.device)
        sweeps = fewest_sweeps(args.peer, atoms, theirs)
        peer_time, our_time, least_time = side_by_side(
            partial(args.peer, atoms),
            partial(ours, atoms, args.device),
            partial(args.peer, atoms, sweeps),
        )
        ratios.append((peer_time / our_time, least_time / our_time))
        print(
            f"| {shape[:4]} | {peer_time:.2f} s | {our_time:.3f} s | {ratios[-1][0]:.0f} "
            f"| {sweeps} | {ratios[-1][1]:.1f} "
            f"| {problem.score(theirs):.3f} / {problem.score(found):.3f} |",
            flush=True,
        )
    as_called, at_least = map(geometric_mean, zip(*ratios, strict=True))
    print(f"| Geometric mean | | | {as_called:.0f} | | {at_least:.1f} | |")


if __name__ == "__main__":
    main()
