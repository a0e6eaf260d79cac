"""Time `torch-spahm fit` on twelve sites' CSV files: python benchmarks/tables.py [ROWS_A_SITE]"""

import resource
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from torch_spahm.cli import main

SITES, COLUMNS = 12, 10


def site(seed: int, rows: int) -> pd.DataFrame:
    """A smooth function of five columns, with noise of sd 0.3, on this site's own region."""
    random = np.random.default_rng(seed)
    x = random.normal(0.5 * random.normal(size=COLUMNS), size=(rows, COLUMNS))
    y = np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2] + np.tanh(x[:, 3]) + 0.3 * x[:, 4]
    return pd.DataFrame(x).add_prefix("x").assign(y=random.normal(y, 0.3)).round(5)


if __name__ == "__main__":
    rows = int(sys.argv[1]) if sys.argv[1:] else 10_000
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"site-{seed:02}.csv")) for seed in range(SITES)]
        for seed, file in enumerate(files):
            site(seed, rows).to_csv(file, index=False)
        start = time.process_time()
        with suppress(SystemExit):
            main(["fit", *files, "--target", "y", "--out", folder])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in KiB
    print(f"{time.process_time() - start:.0f} CPU seconds, {peak:.2f} GiB")
