"""The client's half of a kind of model."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm._rounds.policy import Policy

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
        policy: The site's own `Policy`.
        changes: Sentences on what the policy changed or withheld, for the site's record.
        least_share: In a `Sum`, the least share of its rows that the site must read, for the total
            to have rows enough for its features.
        salt: In a salted `Sum`, a secret that all its sites share, and the server lacks.
    """

    def __init__(
        self,
        tensors: Arrays,
        config: Mapping[str, Any],
        memory: Arrays | None = None,
        policy: Policy | None = None,
    ) -> None:
        super().__init__(tensors)
        self.config = dict(config)
        self.memory = dict(memory or {})
        self.policy, self.changes = policy or Policy(), list[str]()
        self.least_share, self.salt = 0.0, b""


@runtime_checkable
class Client(Protocol):
    """Answers an `Aggregator`, in `run_rounds` or as what `client_app`'s `train` returns.

    A deployment makes a new one for each message, so only ``shared.memory`` lasts between rounds.
    """

    def reply(self, stage: str, shared: Shared) -> Mapping[str, Any]:
        """Return the tensors or arrays, by name, that the server asks for in `stage`."""
