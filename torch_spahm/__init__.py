"""Fuse federated models whose parameters do not line up."""

from importlib.metadata import version

from torch_spahm.aggregation import Aggregator
from torch_spahm.errors import ConvergenceWarning, FormatError, InputError
from torch_spahm.families import Gaussian
from torch_spahm.fusion import Fusion, fuse
from torch_spahm.prior import BetaBernoulli

__all__ = [
    "Aggregator",
    "BetaBernoulli",
    "ConvergenceWarning",
    "FormatError",
    "Fusion",
    "Gaussian",
    "InputError",
    "fuse",
]

__version__ = version("torch-spahm")
