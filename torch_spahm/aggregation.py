"""Federated methods as programs of stages, their results, and their rounds in plain Python."""

from torch_spahm._arrays import Arrays
from torch_spahm._rounds.aggregator import MATCH, Aggregate, Aggregator
from torch_spahm._rounds.client import Client, Shared
from torch_spahm._rounds.in_process import run_rounds
from torch_spahm._rounds.policy import Policy
from torch_spahm._rounds.program import Program
from torch_spahm._rounds.result import Fused, Outcome
from torch_spahm._rounds.site import Site
from torch_spahm._rounds.stages import Match, Repeat, Sum

__all__ = [
    "MATCH",
    "Aggregate",
    "Aggregator",
    "Arrays",
    "Client",
    "Fused",
    "Match",
    "Outcome",
    "Policy",
    "Program",
    "Repeat",
    "Shared",
    "Site",
    "Sum",
    "run_rounds",
]
