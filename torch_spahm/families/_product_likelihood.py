"""A `Product` as the matcher sees it: its parts' likelihoods, with statistics side by side."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families._likelihood import Floats, Indices, Likelihood
from torch_spahm.families.base import Family

if TYPE_CHECKING:
    from torch_spahm.families.product import Product


@dataclass(frozen=True, eq=False)
class ProductLikelihood(Likelihood):
    """`widths` holds the number of statistics of each of the `parts`."""

    product: "Product"
    parts: Sequence[Likelihood]
    widths: list[int]

    @classmethod
    def of(cls, product: "Product", parts: Sequence[Likelihood]) -> Self:
        return cls(product, parts, [part.statistics().shape[1] for part in parts])

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def working_device(self) -> torch.device:
        return self.parts[0].working_device

    def statistics(self) -> Tensor:
        return self._join(part.statistics() for part in self.parts)

    def joining(self, rows: Indices, hosts: Tensor) -> Tensor:
        return self._join(part.joining(rows, own) for part, own in self._split(hosts))

    def log_marginal(self, blocks: Tensor) -> Floats:
        return np.sum([part.log_marginal(own) for part, own in self._split(blocks)], axis=0)

    @property
    def log_constant(self) -> float:
        return sum(part.log_constant for part in self.parts)

    def ranking(self, blocks: Tensor, bonus: Floats) -> Callable[[Indices], Tensor]:
        rankings = [part.ranking(own, bonus / len(self.parts)) for part, own in self._split(blocks)]
        return lambda rows: torch.stack([rank(rows) for rank in rankings]).sum(0)

    def gains(
        self, rows: Indices, blocks: Tensor, pairs: Indices, statistics: Tensor, without: Indices
    ) -> Floats:
        pieces = self._split(blocks, statistics)
        return np.sum(
            [part.gains(rows, sums, pairs, own, without) for part, sums, own in pieces], 0
        )

    def first(self, num_atoms: int) -> Self:
        return replace(self, parts=[part.first(num_atoms) for part in self.parts])

    def simpler(self) -> Self | None:
        parts = [part.simpler() or part for part in self.parts]
        return None if parts == list(self.parts) else replace(self, parts=parts)

    def refit(self, statistics: Tensor, labels: Indices, blocks: Tensor) -> tuple[Self, Tensor]:
        fitted = [
            part.refit(own, labels, sums) for part, own, sums in self._split(statistics, blocks)
        ]
        parts, tables = zip(*fitted, strict=True)
        return replace(self, parts=parts), self._join(tables)

    def finish(
        self, statistics: Tensor, labels: Indices, blocks: Tensor
    ) -> tuple[Family, Tensor, float]:
        done = [
            part.finish(own, labels, sums) for part, own, sums in self._split(statistics, blocks)
        ]
        families, tables, terms = zip(*done, strict=True)
        return self.product._with(families), torch.cat(tables, dim=1), sum(terms)

    def adopt(self, blocks: Tensor) -> Tensor:
        pieces = zip(self.parts, self.product._split(blocks), strict=True)
        return self._join(part.adopt(own) for part, (_, own) in pieces)

    def _split(self, *tables: Tensor) -> Iterator[tuple[Any, ...]]:
        """Pair each part with its own columns of each table."""
        columns = (table.split(self.widths, dim=1) for table in tables)
        for part, *own in zip(self.parts, *columns, strict=True):
            yield part, *(piece.to(part.device) for piece in own)

    def _join(self, tables: Iterable[Tensor]) -> Tensor:
        return torch.cat([table.to(self.device) for table in tables], dim=1)
