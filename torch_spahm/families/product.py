"""Atoms whose columns are of several kinds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.families._support import Violation
from torch_spahm.families.base import Family


@dataclass(frozen=True, eq=False)
class Product(Family):
    """Independent families over consecutive blocks of columns, which share one matching.

    Attributes:
        parts: Each family with its number of columns, from left to right, such as
            ``[(Gaussian(), 3), (GammaPoisson(), 2)]``.
    """

    parts: Sequence[tuple[Family, int]]

    def __post_init__(self) -> None:
        match self.parts:
            case [_, *_] if all(map(_is_part, self.parts)):
                parts = tuple((family, int(width)) for family, width in self.parts)
                object.__setattr__(self, "parts", parts)
            case _:
                raise InputError(
                    "Product: expected a list of (family, number of columns), such as "
                    f"[(Gaussian(), 3), (GammaPoisson(), 2)], got {self.parts!r}."
                )

    def statistics(self, atoms: Tensor) -> Tensor:
        return torch.cat(
            [family.statistics(own) for family, own in split_atoms(self, atoms)], dim=1
        )

    def log_marginal(self, blocks: Tensor) -> Tensor:
        return torch.stack(
            [family.log_marginal(own) for family, own in split_blocks(self, blocks)]
        ).sum(0)

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        parts = zip(split_blocks(self, atoms), split_blocks(self, blocks), strict=True)
        terms = [family.log_predictive(x, own) for (family, x), (_, own) in parts]
        return torch.stack(terms).sum(0)

    def estimate(self, blocks: Tensor) -> Tensor:
        return torch.cat(
            [family.estimate(own) for family, own in split_blocks(self, blocks)], dim=-1
        )

    def violation(self, atoms: Tensor) -> Violation | None:
        start = 0
        for family, own in split_atoms(self, atoms):
            if found := family.violation(own):
                if found.column is not None:
                    return found._replace(column=start + found.column)
                where = f"in columns {start} to {start + own.shape[1] - 1}"
                return found._replace(reason=f"{where}, {found.reason}")
            start += own.shape[1]
        return None


def with_parts(product: Product, families: Iterable[Family]) -> Product:
    """Return the product of other families over the same columns."""
    return Product([(new, width) for new, (_, width) in zip(families, product.parts, strict=True)])


def split_atoms(product: Product, atoms: Tensor) -> Iterator[tuple[Family, Tensor]]:
    """Pair each family with its own columns of the atoms, (N, D)."""
    families, widths = zip(*product.parts, strict=True)
    if sum(widths) != atoms.shape[1]:
        raise InputError(
            f"Product: expected atoms of width {' + '.join(map(str, widths))}, "
            f"got width {atoms.shape[1]}."
        )
    return zip(families, atoms.split(widths, dim=1), strict=True)


def split_blocks(product: Product, blocks: Tensor) -> Iterator[tuple[Family, Tensor]]:
    """Pair each family with its own statistics of the blocks, (..., S)."""
    if "_sizes" not in vars(product):
        sizes = [f.statistics(blocks.new_ones(0, width)).shape[1] for f, width in product.parts]
        vars(product)["_sizes"] = sizes
    families = [family for family, _ in product.parts]
    return zip(families, blocks.split(vars(product)["_sizes"], dim=-1), strict=True)


def _is_part(part: object) -> bool:
    match part:
        case (Family(), Integral() as width):
            return int(width) > 0
    return False
