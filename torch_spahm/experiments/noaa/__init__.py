"""The paper's Table 1: fifty states fuse their sparse GPs of daily temperature."""

from torch_spahm.experiments.noaa._run import PAPER, describe, is_simulated, run_noaa
from torch_spahm.experiments.noaa._settings import Settings, demo_settings, noaa_settings

__all__ = [
    "PAPER",
    "Settings",
    "demo_settings",
    "describe",
    "is_simulated",
    "noaa_settings",
    "run_noaa",
]
