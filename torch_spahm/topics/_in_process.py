"""Fusing LDA models in plain Python, with no transport."""

from collections.abc import Iterable
from typing import Any

from torch_spahm._rounds.in_process import make_clients, run_openly
from torch_spahm.topics._aggregator import LDAAggregator
from torch_spahm.topics._client import LDAClient
from torch_spahm.topics._fused import FusedLDA


def fuse_models(
    models: Iterable[Any],
    *,
    vocabularies: Iterable[Any] | None = None,
    data: Iterable[Any] | None = None,
    **options: Any,
) -> FusedLDA:
    """Fuse fitted `HDP` and `LatentDirichletAllocation` models into one. They are not changed.

    They may differ in their numbers of topics and in their vocabularies.

    Args:
        models: One model a client.
        vocabularies: One a model, as `LDAClient` takes it. Not needed if all have the same columns.
        data: Each client's documents, as `LDAClient` takes them. With them, `refinement_rounds` is
            20 by default.
        **options: For `LDAAggregator`, such as `refinement_rounds` and `seed`.

    Raises:
        InputError: Naming the client and the cause.
    """
    clients = make_clients(LDAClient, models, vocabularies=vocabularies, data=data)
    options = {"refinement_rounds": 20 * (data is not None), **options}
    return FusedLDA.from_arrays(run_openly(LDAAggregator(**options), clients))
