"""The authors' matcher, loaded from a checkout of github.com/IBM/SPAHM."""

import contextlib
import io
import runpy
from pathlib import Path

import numpy as np

SWEEPS = 10


class Peer:
    """Calls `match_local_atoms` with the arguments that the authors' own experiments pass."""

    def __init__(self, checkout: str) -> None:
        source = Path(checkout, "topicmodeling", "matching", "gaus_marginal_matching.py")
        if not source.is_file():
            raise SystemExit(f"Expected a checkout of IBM/SPAHM, but {source} does not exist.")
        self._match = runpy.run_path(str(source))["match_local_atoms"]

    def __call__(self, local_atoms: list[np.ndarray], sweeps: int = SWEEPS) -> list[list[int]]:
        np.random.seed(0)  # noqa: NPY002  It draws from the global generator.
        with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            return self._match(local_atoms, sigma=1, sigma0=1, gamma=1, it=sweeps)[3]
