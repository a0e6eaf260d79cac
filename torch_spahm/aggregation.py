"""The two halves of a kind of model, its result, and their rounds in plain Python."""

from torch_spahm._arrays import Arrays
from torch_spahm._rounds.aggregator import MATCH, Aggregate, Aggregator
from torch_spahm._rounds.client import Client, Shared
from torch_spahm._rounds.in_process import run_rounds
from torch_spahm._rounds.result import Fused, Outcome

__all__ = [
    "MATCH",
    "Aggregate",
    "Aggregator",
    "Arrays",
    "Client",
    "Fused",
    "Outcome",
    "Shared",
    "run_rounds",
]
