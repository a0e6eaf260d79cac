"""A `Product` as the matcher sees it: its parts' likelihoods, with statistics side by side."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families import Family, Product
from torch_spahm.families.product import split_atoms, split_blocks, with_parts
from torch_spahm.search.arrays import Array, Indices, library, on_host
from torch_spahm.search.likelihoods.base import Likelihood, Pairs
from torch_spahm.search.likelihoods.neighbours import likely_copies
from torch_spahm.search.likelihoods.plain import Learner


class ProductLearner(Learner):
    """Learns each part by its own of the `learners`."""

    def __init__(
        self, product: Product, learners: Sequence[Learner], atoms: Tensor, owners: Tensor
    ) -> None:
        self._learners = list(learners)
        separate = with_parts(product, [learner.starts[0] for learner in learners])
        # Within a few columns, strangers lie closer than copies do. Neighbours in all are copies.
        starts = [
            self.fit(separate, sum(map(separate.statistics, atoms[pairs.T])))  # type: ignore[arg-type]
            for pairs in likely_copies(atoms, owners)
        ]
        num_noise = sum(learner.num_noise_parameters for learner in learners)
        self.num_prior_parameters = sum(learner.num_prior_parameters for learner in learners)
        super().__init__([*starts, separate], num_noise)

    def fit(self, family: Family, blocks: Tensor) -> Family:
        assert isinstance(family, Product)
        parts = zip(self._learners, split_blocks(family, blocks), strict=True)
        return with_parts(family, [learner.fit(*part) for learner, part in parts])

    def likelihood(self, start: Family, atoms: Tensor, sizes: Indices) -> Likelihood:
        assert isinstance(start, Product)
        parts = zip(self._learners, split_atoms(start, atoms), strict=True)
        return ProductLikelihood.of(start, [each.likelihood(*part, sizes) for each, part in parts])

    def finish(self, family: Family, blocks: Tensor) -> Family:
        assert isinstance(family, Product)
        parts = zip(self._learners, split_blocks(family, blocks), strict=True)
        return with_parts(family, [learner.finish(*part) for learner, part in parts])


@dataclass(frozen=True, eq=False)
class ProductLikelihood(Likelihood):
    """`widths` holds the number of statistics of each of the `parts`."""

    product: Product
    parts: Sequence[Likelihood]
    widths: list[int]

    @classmethod
    def of(cls, product: Product, parts: Sequence[Likelihood]) -> Self:
        return cls(product, parts, [part.statistics().shape[1] for part in parts])

    def statistics(self) -> Array:
        return _join(part.statistics() for part in self.parts)

    def joining(self, pairs: Pairs) -> Array:
        return _join(part.joining(own) for part, own in self._split_pairs(pairs))

    def gains(self, pairs: Pairs) -> Array:
        return sum(part.gains(own) for part, own in self._split_pairs(pairs))

    def log_marginal(self, blocks: Array) -> Array:
        return sum(part.log_marginal(own) for part, own in self._split(blocks))

    @property
    def log_constant(self) -> float:
        return sum(part.log_constant for part in self.parts)

    def ranking(self, blocks: Array, bonus: Array) -> Callable[[Array], Array]:
        rankings = [part.ranking(own, bonus / len(self.parts)) for part, own in self._split(blocks)]
        return lambda rows: sum(rank(rows) for rank in rankings)

    def first(self, num_atoms: int) -> Self:
        return replace(self, parts=[part.first(num_atoms) for part in self.parts])

    def simpler(self) -> Self | None:
        parts = [part.simpler() or part for part in self.parts]
        return None if parts == list(self.parts) else replace(self, parts=parts)

    def refit(self, statistics: Array, labels: Array, blocks: Array) -> tuple[Self, Array]:
        fitted = [
            part.refit(own, labels, sums) for part, own, sums in self._split(statistics, blocks)
        ]
        parts, tables = zip(*fitted, strict=True)
        return replace(self, parts=parts), _join(tables)

    def finish(
        self, statistics: Array, labels: Array, blocks: Array
    ) -> tuple[Family, Tensor, float]:
        done = [
            part.finish(own, labels, sums) for part, own, sums in self._split(statistics, blocks)
        ]
        families, tables, terms = zip(*done, strict=True)
        return with_parts(self.product, families), torch.cat(tables, dim=1), sum(terms)

    def adopt(self, blocks: Tensor) -> Array:
        pieces = zip(self.parts, split_blocks(self.product, blocks), strict=True)
        return _join(part.adopt(own) for part, (_, own) in pieces)

    def _split(self, *tables: Array) -> Iterator[tuple[Any, ...]]:
        """Pair each part with its own columns of each table."""
        end = 0
        for part, width in zip(self.parts, self.widths, strict=True):
            columns = slice(end, end := end + width)
            pieces = (table[:, columns] for table in tables)
            yield part, *(np.ascontiguousarray(own) if on_host(own) else own for own in pieces)

    def _split_pairs(self, pairs: Pairs) -> Iterator[tuple[Likelihood, Pairs]]:
        for part, blocks, statistics in self._split(pairs.blocks, pairs.statistics):
            yield part, pairs._replace(blocks=blocks, statistics=statistics)


def _join(tables: Iterable[Array]) -> Array:
    tables = list(tables)
    return library(tables[0]).hstack(tables)
