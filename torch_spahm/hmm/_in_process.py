"""Fusing HMMs in plain Python, with no transport."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor

from torch_spahm._rounds.in_process import make_clients, naming, one_each, run_openly
from torch_spahm.errors import InputError
from torch_spahm.hmm._aggregator import HMMAggregator
from torch_spahm.hmm._client import HMMClient, use_one_alphabet
from torch_spahm.hmm._fused import FusedHMM
from torch_spahm.hmm._parameters import Parameters
from torch_spahm.hmm._sequences import is_stacked


def fuse_models(
    models: Iterable[Any],
    *,
    data: Iterable[Any] | None = None,
    assignments: Iterable[Any] | None = None,
    **options: Any,
) -> FusedHMM:
    """Match the models' states, and pool their emissions and transitions. They are not changed.

    They may differ in their number of states, but not in their channels or kind of emission.

    Args:
        models: One `HMM` or hmmlearn model a client; see `HMMClient`.
        data: For hmmlearn models, each one's sequences, its pair ``(X, lengths)``, or None.
        assignments: A matching to use instead of SPAHM's: for each model, (K_j,) fused states
            counted from 0. Several states of one model may share one.
        **options: For `HMMAggregator`, such as `max_frames` and `seed`.

    Raises:
        InputError: Naming the client and the cause.
    """
    if isinstance(data, list | tuple) and is_stacked(data) and data[1] is not None:
        raise InputError("data: expected one pair (X, lengths) for each model, got a single pair.")
    clients = make_clients(HMMClient, models, data=data)
    use_one_alphabet(cast(list[HMMClient], clients))
    aggregator = HMMAggregator(**options)
    if assignments is not None:
        aggregator = _GivenMatching(one_each(assignments, "assignments", len(clients)))
    return FusedHMM.from_arrays(run_openly(aggregator, clients))


class _GivenMatching(HMMAggregator):
    def __init__(self, assignments: list[Any]) -> None:
        super().__init__()
        self._assignments = assignments

    def _match(self, models: list[Parameters]) -> list[Tensor]:
        assignments = []
        for index, (model, given) in enumerate(zip(models, self._assignments, strict=True)):
            with naming(index):
                assignments.append(_as_states(given, len(model)))
        used = torch.cat(assignments).unique().tolist()
        if used != list(range(len(used))):
            raise InputError(f"assignments: expected states from 0 up without a gap, got {used}.")
        return assignments


def _as_states(given: Any, count: int) -> Tensor:
    states = given.tolist() if hasattr(given, "tolist") else given
    is_list = isinstance(states, list | tuple | range) and len(states) == count
    if not is_list or any(not hasattr(state, "__index__") for state in states):
        raise InputError(f"assignments: expected {count} integers, one a state, got {states!r}.")
    return torch.tensor([int(state) for state in states])
