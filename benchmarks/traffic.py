"""What `fuse` does on a GPU, sends to it and waits for, counted on the tests' stand-in for one.

python -m benchmarks.traffic
"""

import os
from importlib import import_module

import numpy as np

from benchmarks.arithmetic import counting, counts
from benchmarks.problems import real_atoms
from tests.pretend_gpu import waits_by_sweep
from torch_spahm import fuse


def copies(clients: int, noise: float) -> list[np.ndarray]:
    """Give each client 50 of 100 standard normal atoms in 16 columns."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(100, 16))
    return [rng.normal(centres[rng.permutation(100)[:50]], noise) for _ in range(clients)]


def main() -> None:
    os.environ["NUMBA_DISABLE_JIT"] = "1"  # so that the steps of the host's loops can be counted
    import_module("torch_spahm._matching")
    problems = {
        f"{clients:,} clients, noise sd {noise}": copies(clients, noise)
        for clients, noise in [(1000, 0.1), (100, 0.7), (1000, 0.7)]
    }
    if "TORCH_SPAHM_DATA" in os.environ:
        problems["`neurons`"] = real_atoms("neurons")
    print("| Atoms | Arithmetic on the device | Most waits in a sweep | All waits | Up | Down |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, local_atoms in problems.items():
        with counting() as gpu, waits_by_sweep(gpu) as waits:
            fuse(local_atoms, device="cuda")
        used, share = gpu.traffic, counts["device"] / counts.total()
        print(
            f"| {name} | {share:.1%} | {max(waits)} | {used.waits} "
            f"| {used.bytes_up / 1e6:.1f} MB | {used.bytes_down / 1e6:.1f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
