"""What `fuse` sends to a GPU and back, counted on the tests' stand-in for one.

python -m benchmarks.traffic
"""

import numpy as np

from tests.pretend_gpu import PretendGPU
from torch_spahm import fuse


def main() -> None:
    print("| Noise sd | Uploads | Sent up | Waits | Sent to the host |")
    print("|--:|--:|--:|--:|--:|")
    for noise in (0.1, 0.7):
        rng = np.random.default_rng(0)
        centres = rng.normal(size=(100, 16))
        local_atoms = [rng.normal(centres[rng.permutation(100)[:50]], noise) for _ in range(1000)]
        with PretendGPU() as gpu:
            fuse(local_atoms, device="cuda")
        used = gpu.traffic
        print(
            f"| {noise} | {used.uploads} | {used.bytes_up / 1e6:.1f} MB | {used.waits} "
            f"| {used.bytes_down / 1e6:.1f} MB |"
        )


if __name__ == "__main__":
    main()
