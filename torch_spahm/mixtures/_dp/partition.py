"""Rows in clusters, scored with the clusters' parameters integrated out."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.families import Family


@dataclass(frozen=True)
class Process:
    """The model: a Chinese restaurant process over clusters, each drawn from `family`."""

    family: Family
    concentration: float

    def terms(self, blocks: Tensor) -> Tensor:
        """Return each cluster's part in the log joint, log α + lnΓ(n) + ℓ: (..., S) to (...)."""
        sizes = blocks[..., 0]
        return math.log(self.concentration) + sizes.lgamma() + self.family.log_marginal(blocks)

    def attraction(self, rows: Tensor, blocks: Tensor) -> Tensor:
        """Return log n + log p(row | cluster), (N, K). An empty block stands for a new cluster."""
        return self.family.log_predictive(rows, blocks) + self.log_seats(blocks[:, 0])

    def log_seats(self, sizes: Tensor) -> Tensor:
        return torch.where(sizes > 0, sizes, self.concentration).log()


@dataclass(frozen=True, eq=False)
class Partition:
    """N rows in K clusters, none of them empty.

    Attributes:
        rows: (N, S) each row's statistics.
        labels: (N,) each row's cluster.
        blocks: (K, S) each cluster's summed statistics.
    """

    process: Process
    rows: Tensor
    labels: Tensor
    blocks: Tensor

    @classmethod
    def of(cls, process: Process, rows: Tensor, labels: Tensor) -> "Partition":
        """Sum the rows by label, closing any gaps in the labels."""
        is_used = labels.bincount() > 0
        labels = (is_used.cumsum(0) - 1)[labels]
        return cls(process, rows, labels, sum_by_label(rows, labels, int(is_used.sum())))

    def relabelled(self, labels: Tensor) -> "Partition":
        return Partition.of(self.process, self.rows, labels)

    @cached_property
    def terms(self) -> Tensor:
        return self.process.terms(self.blocks)

    @cached_property
    def log_joint(self) -> float:
        """log p(rows, partition)."""
        alpha = self.process.concentration
        return float(self.terms.sum()) + math.lgamma(alpha) - math.lgamma(len(self.rows) + alpha)

    @cached_property
    def attraction(self) -> Tensor:
        """`Process.attraction` of each cluster as it stands, and then of a new one: (N, K + 1)."""
        blocks = torch.cat([self.blocks, torch.zeros_like(self.blocks[:1])])
        return self.process.attraction(self.rows, blocks)

    @property
    def tolerance(self) -> float:
        """The least gain that is not rounding."""
        return 1e-8 + 1e-11 * abs(self.log_joint)

    def better_of(self, rival: "Partition") -> "Partition":
        return rival if rival.log_joint > self.log_joint + self.tolerance else self
