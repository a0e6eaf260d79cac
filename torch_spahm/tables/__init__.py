"""From each site's own table to one federated model: regression, classification or clusters."""

from torch_spahm.tables._aggregator import TableAggregator
from torch_spahm.tables._client import TableClient
from torch_spahm.tables._fit import fit
from torch_spahm.tables._fused import FusedTable
from torch_spahm.tables._report import Report

__all__ = ["FusedTable", "Report", "TableAggregator", "TableClient", "fit"]
