"""Likelihoods: how a global atom is drawn, and how clients' copies scatter around it."""

from torch_spahm.families.base import Family
from torch_spahm.families.gaussian import Gaussian

__all__ = ["Family", "Gaussian"]
