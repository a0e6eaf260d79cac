"""Fusing LDA models in plain Python, with no transport."""

from collections.abc import Iterable
from typing import Any

from torch_spahm._rounds import naming, one_each, run_rounds
from torch_spahm.errors import InputError
from torch_spahm.topics._aggregator import LDAAggregator
from torch_spahm.topics._client import LDAClient
from torch_spahm.topics._fused import FusedLDA


def fuse_models(
    models: Iterable[Any], *, vocabularies: Iterable[Any] | None = None, **options: Any
) -> FusedLDA:
    """Fuse fitted `LatentDirichletAllocation` models into one. The models are not changed.

    They may differ in their numbers of topics and in their vocabularies.

    Args:
        models: One model a client.
        vocabularies: One a model, as `LDAClient` takes it. Not needed if all have the same columns.
        **options: For `LDAAggregator`, such as `family` and `seed`.

    Raises:
        InputError: Naming the client and the cause.
    """
    if hasattr(models, "fit") or not isinstance(models, Iterable):
        raise InputError(f"Expected a list of models, got one {type(models).__name__}.")
    models = list(models)
    vocabularies = one_each(vocabularies, "vocabularies", len(models))
    clients = []
    for index, (model, vocabulary) in enumerate(zip(models, vocabularies, strict=True)):
        with naming(index):
            clients.append(LDAClient(model, vocabulary))
    outcome = run_rounds(LDAAggregator(**options), clients)
    return FusedLDA.from_arrays(outcome.state, outcome.assignments or ())
