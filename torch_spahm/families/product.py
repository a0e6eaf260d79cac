"""Atoms whose columns are of several kinds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.families._likelihood import Likelihood
from torch_spahm.families._neighbours import likely_copies
from torch_spahm.families._product_likelihood import ProductLikelihood
from torch_spahm.families._support import Violation
from torch_spahm.families.base import Family, Learner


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
        return torch.cat([family.statistics(own) for family, own in self._columns(atoms)], dim=1)

    def log_marginal(self, blocks: Tensor) -> Tensor:
        return torch.stack([family.log_marginal(own) for family, own in self._split(blocks)]).sum(0)

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        parts = zip(self._split(atoms), self._split(blocks), strict=True)
        terms = [family.log_predictive(x, own) for (family, x), (_, own) in parts]
        return torch.stack(terms).sum(0)

    def estimate(self, blocks: Tensor) -> Tensor:
        return torch.cat([family.estimate(own) for family, own in self._split(blocks)], dim=-1)

    def _violation(self, atoms: Tensor) -> Violation | None:
        start = 0
        for family, own in self._columns(atoms):
            if found := family._violation(own):
                if found.column is not None:
                    return found._replace(column=start + found.column)
                where = f"in columns {start} to {start + own.shape[1] - 1}"
                return found._replace(reason=f"{where}, {found.reason}")
            start += own.shape[1]
        return None

    def _outliers(self, atoms: Tensor) -> Tensor:
        flags = torch.stack([family._outliers(own) for family, own in self._columns(atoms)]).any(0)
        return flags & ~flags.all()

    def _far_clients(self, atoms: Tensor, sizes: np.ndarray) -> np.ndarray:
        far = np.any([family._far_clients(own, sizes) for family, own in self._columns(atoms)], 0)
        return far & ~far.all()

    def _likelihood(self, atoms: Tensor, sizes: np.ndarray) -> Likelihood:
        parts = [family._likelihood(own, sizes) for family, own in self._columns(atoms)]
        return ProductLikelihood.of(self, parts)

    def _alone(self, atoms: Tensor) -> Tensor:
        return torch.cat([family._alone(own) for family, own in self._columns(atoms)], dim=1)

    def _learner(self, atoms: Tensor, owners: Tensor) -> Learner:
        learners = [family._learner(own, owners) for family, own in self._columns(atoms)]
        return _ProductLearner(self, learners, atoms, owners)

    def _with(self, families: Sequence[Family]) -> "Product":
        return Product([(new, width) for new, (_, width) in zip(families, self.parts, strict=True)])

    def _columns(self, atoms: Tensor) -> Iterator[tuple[Family, Tensor]]:
        families, widths = zip(*self.parts, strict=True)
        if sum(widths) != atoms.shape[1]:
            raise InputError(
                f"Product: expected atoms of width {' + '.join(map(str, widths))}, "
                f"got width {atoms.shape[1]}."
            )
        return zip(families, atoms.split(widths, dim=1), strict=True)

    def _split(self, blocks: Tensor) -> Iterator[tuple[Family, Tensor]]:
        """Pair each family with its own statistics."""
        if "_sizes" not in vars(self):
            sizes = [f.statistics(blocks.new_ones(0, width)).shape[1] for f, width in self.parts]
            vars(self)["_sizes"] = sizes
        families = [family for family, _ in self.parts]
        return zip(families, blocks.split(vars(self)["_sizes"], dim=-1), strict=True)


class _ProductLearner(Learner):
    def __init__(
        self, product: Product, learners: Sequence[Learner], atoms: Tensor, owners: Tensor
    ) -> None:
        self._learners = list(learners)
        separate = product._with([learner.starts[0] for learner in learners])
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
        parts = zip(self._learners, family._split(blocks), strict=True)
        return family._with([learner.fit(*part) for learner, part in parts])

    def likelihood(self, start: Family, atoms: Tensor, sizes: np.ndarray) -> Likelihood:
        assert isinstance(start, Product)
        parts = zip(self._learners, start._columns(atoms), strict=True)
        return ProductLikelihood.of(start, [each.likelihood(*part, sizes) for each, part in parts])

    def finish(self, family: Family, blocks: Tensor) -> Family:
        assert isinstance(family, Product)
        parts = zip(self._learners, family._split(blocks), strict=True)
        return family._with([learner.finish(*part) for learner, part in parts])


def _is_part(part: object) -> bool:
    match part:
        case (Family(), Integral() as width):
            return int(width) > 0
    return False
