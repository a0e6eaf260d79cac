"""A column's count, mean and variance, in a form that sites can add up without losing a digit.

Sums of squares cancel on a column such as timestamps, and centring them would take a second round.
So they are exact integers, sent in digits that are small enough to be added with no carry.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from torch_spahm.errors import InputError

LARGEST = 1e100
_UNIT = 2**384  # about 4e115
_BITS, _DIGITS = 32, 24  # of a sum; a sum of squares has twice as many
WIDTH = 1 + 3 * _DIGITS


@dataclass(frozen=True)
class Moments:
    count: int = 0
    mean: float = 0.0
    variance: float = 0.0

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """Summarise the finite ones of `values`, (N,)."""
        known = values[np.isfinite(values)]
        return cls(len(known), float(known.mean()), float(known.var())) if len(known) else cls()

    @classmethod
    def pooled(cls, parts: Iterable["Moments"]) -> "Moments":
        sums = zip(*(part._sums() for part in (cls(), *parts)), strict=True)
        return cls._of_sums(*map(sum, sums))

    @property
    def varies(self) -> bool:
        return self.variance**0.5 > 1e-13 * abs(self.mean)

    @property
    def scale(self) -> float:
        """What standardises the column: its deviation, or 1 if that is only rounding."""
        return self.variance**0.5 if self.varies else 1.0

    def _sums(self) -> tuple[int, int, int]:
        if not max(abs(self.mean), self.variance**0.5) <= LARGEST:
            raise InputError(f"Expected no number beyond ±{LARGEST}.")
        mean = round(Fraction(self.mean) * _UNIT)
        square = mean**2 + round(Fraction(self.variance) * _UNIT**2)
        return self.count, self.count * mean, self.count * square

    @classmethod
    def _of_sums(cls, count: int, first: int, second: int) -> "Moments":
        if count <= 0:
            return cls()
        scatter = max(second * count - first**2, 0)
        return cls(count, first / (count * _UNIT), scatter / (count * _UNIT) ** 2)


def to_summand(columns: Sequence[Moments]) -> Tensor:
    """Return what a site adds to a total, (D, WIDTH)."""
    rows = []
    for count, first, second in map(Moments._sums, columns):
        rows.append([count, *_digits(first, _DIGITS), *_digits(second, 2 * _DIGITS)])
    return torch.tensor(rows, dtype=torch.float64).reshape(len(columns), WIDTH)


def from_total(total: Tensor) -> list[Moments]:
    """Return each column's moments over all the rows behind a total of `to_summand`s."""
    return [
        Moments._of_sums(row[0], _number(row[1 : 1 + _DIGITS]), _number(row[1 + _DIGITS :]))
        for row in total.long().tolist()
    ]


def _digits(number: int, count: int) -> list[int]:
    sign = -1 if number < 0 else 1
    return [sign * ((abs(number) >> (_BITS * place)) % 2**_BITS) for place in range(count)]


def _number(digits: Sequence[int]) -> int:
    return sum(digit << (_BITS * place) for place, digit in enumerate(digits))
