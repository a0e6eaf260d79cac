"""The paper's motion-capture study: two subjects fuse their HMMs of exercise routines."""

from torch_spahm.experiments.mocap._methods import DEFAULT_METHODS, METHODS, Settings
from torch_spahm.experiments.mocap._run import PAPER_STATES, describe, run_mocap

__all__ = ["DEFAULT_METHODS", "METHODS", "PAPER_STATES", "Settings", "describe", "run_mocap"]
