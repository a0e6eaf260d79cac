"""The client's half of a kind of model."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from torch_spahm._arrays import Arrays

# Keys of a request's config.
ROUND = "server-round"
STAGE = "stage"
UPLOAD_ROUND = "upload-round"


class Shared(dict[str, Tensor]):
    """The tensors that the server sent, by name.

    After a match these include ``"atoms"`` (L, D), ``"atom_ids"`` (L,) and, if the server used
    this client's latest upload, ``"assignment"`` (L_j,).

    Attributes:
        config: The message's config, with ``"server-round"``.
        memory: This client's own tensors, by name, which are never sent. What a call leaves here
            is there at the next, on the CPU, even in a deployment. If it raises, nothing is kept.
    """

    def __init__(
        self, tensors: Arrays, config: Mapping[str, Any], memory: Arrays | None = None
    ) -> None:
        super().__init__(tensors)
        self.config = dict(config)
        self.memory = dict(memory or {})


@runtime_checkable
class Client(Protocol):
    """Answers an `Aggregator`, in `run_rounds` or as what `client_app`'s `train` returns.

    A deployment makes a new one for each message, so only ``shared.memory`` lasts between rounds.
    """

    def reply(self, stage: str, shared: Shared) -> Mapping[str, Any]:
        """Return the tensors or arrays, by name, that the server asks for in `stage`."""
