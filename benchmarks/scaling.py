"""Time and memory of `fuse` as clients of about 50 atoms in 16 dimensions are added.

python -m benchmarks.scaling [--device cuda]
"""

import argparse
import resource
import sys
import time

from benchmarks.problems import simulated
from torch_spahm import fuse


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    fuse(simulated(20, 100, 16, 1).local_atoms, device=args.device)
    print("| Clients | Local atoms | Time | Time a client | Peak memory of the process | ARI |")
    print("|---|---|---|---|---|---|")
    for clients in (1000, 2000, 5000, 10000):
        problem = simulated(clients, 100, 16, 1)
        start = time.perf_counter()
        fusion = fuse(problem.local_atoms, device=args.device)
        seconds = time.perf_counter() - start
        print(
            f"| {clients:,} | {fusion.counts.sum():,} | {seconds:.2f} s "
            f"| {1000 * seconds / clients:.2f} ms | {peak_megabytes():.0f} MB "
            f"| {problem.score([labels.cpu() for labels in fusion.assignments]):.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
