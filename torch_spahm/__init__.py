"""Fuse federated models whose parameters do not line up."""

from importlib.metadata import version

from torch_spahm.aggregation import Aggregator, Client, Fused, run_rounds
from torch_spahm.errors import ConvergenceWarning, FormatError, InputError, UnmatchedWarning
from torch_spahm.families import Gaussian
from torch_spahm.fusion import Fusion, fuse
from torch_spahm.prior import BetaBernoulli

__all__ = [
    "Aggregator",
    "BetaBernoulli",
    "Client",
    "ConvergenceWarning",
    "FormatError",
    "Fused",
    "Fusion",
    "Gaussian",
    "InputError",
    "UnmatchedWarning",
    "fuse",
    "run_rounds",
]

__version__ = version("torch-spahm")
