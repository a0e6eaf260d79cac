"""Fusing neural networks that share a structure, whatever their widths and initialisations."""

from torch_spahm.nn._aggregator import NetworkAggregator
from torch_spahm.nn._client import NetworkClient
from torch_spahm.nn._fused import FusedNetwork
from torch_spahm.nn._in_process import fuse_models

__all__ = ["FusedNetwork", "NetworkAggregator", "NetworkClient", "fuse_models"]
