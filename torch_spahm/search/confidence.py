"""The probability that each atom's match is right. The arguments are those of `assignment`."""

import numpy as np
from scipy.special import expit, logit

from torch_spahm._compiled import compiled
from torch_spahm.search.arrays import Floats, Indices

# Taking the other clients' matches as known overstates the log odds. These map them to how often
# a match is right (Platt scaling), and come from `python -m benchmarks.calibration --fit`.
SLOPE, SHIFT = 0.75, -0.28

_MAX_EXPONENT = 300.0
_MAX_PASSES = 30
_TOLERANCE = 3e-3


def confidence(offsets: Indices, blocks: Indices, gains: Floats, choices: Indices) -> Floats:
    """Return the calibrated probability, (N,), of choices such as `assign` makes."""
    joining, opening = marginals(offsets, blocks, gains)
    given_others = np.where(choices < 0, opening, joining[np.arange(len(choices)), choices])
    return expit(SLOPE * logit(given_others) + SHIFT)


@compiled()
def marginals(offsets: Indices, blocks: Indices, gains: Floats) -> tuple[Floats, Floats]:
    """Return the probability of each candidate, (N, k), and of opening a block, (N,).

    An assignment is as likely as the exponential of its total gain. Summing over them is a
    permanent, so this is belief propagation, which converges on matchings (Vontobel 2013).
    """
    joining, opening = np.empty_like(gains), np.empty(len(gains))
    width = blocks.shape[1]
    for row in range(len(gains)):
        shift = max(0.0, gains[row].max() - _MAX_EXPONENT)
        opening[row] = np.exp(-min(shift, _MAX_EXPONENT))
        for choice in range(width):
            joining[row, choice] = np.exp(gains[row, choice] - shift)
    # What each atom claims of a block, and how free the block is of its client's other atoms.
    claims, room = np.zeros_like(gains), np.ones_like(gains)
    largest, rest = np.zeros(blocks.max() + 1), np.zeros(blocks.max() + 1)
    for client in range(len(offsets) - 1):
        rows = range(offsets[client], offsets[client + 1])
        for _ in range(_MAX_PASSES):
            for row in rows:
                # Sums from either end leave each choice out, where subtracting it would cancel.
                others = 0.0
                for choice in range(width - 1, -1, -1):
                    claims[row, choice] = others
                    others += joining[row, choice] * room[row, choice]
                before = opening[row]
                for choice in range(width):
                    others = before + claims[row, choice]
                    before += joining[row, choice] * room[row, choice]
                    claim = claims[row, choice] = joining[row, choice] / others
                    # The largest claim stays out of the sum, which it would swamp.
                    block = blocks[row, choice]
                    rest[block] += min(claim, largest[block])
                    largest[block] = max(claim, largest[block])
            change = 0.0
            for row in rows:
                for choice in range(width):
                    block, before = blocks[row, choice], room[row, choice]
                    room[row, choice] = 1 / (
                        1 + rest[block] + (largest[block] - claims[row, choice])
                    )
                    belief = claims[row, choice] * room[row, choice]
                    earlier = claims[row, choice] * before
                    change = max(change, abs(1 / (1 + belief) - 1 / (1 + earlier)))
            for row in rows:
                for block in blocks[row]:
                    largest[block] = rest[block] = 0.0
            if change < _TOLERANCE:
                break
    joining *= room
    totals = joining.sum(1) + opening
    return joining / totals.reshape(-1, 1), opening / totals
