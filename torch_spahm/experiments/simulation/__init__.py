"""The paper's simulation, Figures 1 and 2: recover global centroids from clients' local ones."""

from torch_spahm.experiments.simulation._study import Point, run_simulation, sweeps

__all__ = ["Point", "run_simulation", "sweeps"]
