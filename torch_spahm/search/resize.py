"""Bringing a partition to a number of blocks that is asked for."""

import numpy as np

from torch_spahm.prior import BetaBernoulli
from torch_spahm.search import moves
from torch_spahm.search.arrays import send, to_host
from torch_spahm.search.candidates import USUAL_WIDTH, Candidates
from torch_spahm.search.state import State
from torch_spahm.search.sweep import Sweep
from torch_spahm.search.transfer import Appraisal, Proposals

_STRIDE = 0.1  # of the blocks in one step, so that their neighbours can settle in between


def resize(state: State, count: int, given: BetaBernoulli) -> State:
    """Split or give up the blocks that cost least until there are `count`, and refit.

    `count` is at least the largest client's size, and at most the number of atoms.
    """
    sweep = Sweep(keep_count=True)
    while len(state.counts) != count:
        state = _step(state, count, USUAL_WIDTH).fitted(given)
        state = state if len(state.counts) == count else sweep(state)
    return state


def _step(state: State, count: int, width: int) -> State:
    wanted = count - len(state.counts)
    options = Candidates(state, width).at(state)
    targets = moves.split(state, options, every=True) if wanted > 0 else moves.pour(state, options)
    proposals = Proposals.by_block(state, targets)
    if len(proposals.rows) == 0:
        # Among more candidates than its client has atoms, every atom finds one that is free.
        return _step(state, count, 4 * width)
    appraisal = Appraisal(state, proposals)
    most = min(abs(wanted), int(np.ceil(_STRIDE * len(state.counts))))
    rises = np.where(to_host(appraisal.in_use), to_host(appraisal.rises), -np.inf)
    order = np.argsort(-rises, kind="stable")[:most]
    cheapest = np.zeros(len(rises), dtype=bool)
    cheapest[order] = rises[order] > -np.inf
    return appraisal.carry_out(appraisal.best(send(cheapest, state.labels), sharing=False))
