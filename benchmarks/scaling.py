"""Time and memory of `fuse` as clients are added.

python -m benchmarks.scaling {shared,unshared,noaa-fine} [--clients N ...] [--device cuda]
"""

import argparse
import resource
import sys
import time

import numpy as np

from benchmarks.problems import real_atoms, simulated
from torch_spahm import fuse

PROBLEMS = {
    "shared": (lambda count: simulated(count, 100, 16, 1).local_atoms, [1000, 10_000]),
    "unshared": (lambda count: np.random.default_rng(0).normal(size=(count, 100, 16)), [200]),
    "noaa-fine": (lambda count: real_atoms("noaa-fine")[:count], [12, 25, 50]),
}


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=PROBLEMS)
    parser.add_argument("--clients", type=int, nargs="+")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    fuse(simulated(20, 100, 16, 1).local_atoms, device=args.device)
    print("| Clients | Local atoms | Global atoms | Time | Peak memory of the process |")
    print("|--:|--:|--:|--:|--:|")
    draw, usual = PROBLEMS[args.problem]
    for clients in args.clients or usual:
        local_atoms, start = draw(clients), time.perf_counter()
        fusion = fuse(local_atoms, device=args.device)
        seconds = time.perf_counter() - start
        print(
            f"| {clients:,} | {int(fusion.counts.sum()):,} | {len(fusion.atoms):,} "
            f"| {seconds:.2f} s | {peak_megabytes():.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
