"""SPAHM in Flower: the strategy, the client side, and simulation in one call."""

from torch_spahm.aggregation import Shared
from torch_spahm.strategies._client import client_app, load_tensors, save_tensors
from torch_spahm.strategies._legacy import LegacySPAHMStrategy
from torch_spahm.strategies._simulation import simulate
from torch_spahm.strategies._strategy import SPAHMStrategy
from torch_spahm.strategies._wire import Limits

__all__ = [
    "LegacySPAHMStrategy",
    "Limits",
    "SPAHMStrategy",
    "Shared",
    "client_app",
    "load_tensors",
    "save_tensors",
    "simulate",
]
