"""Who is connected, who they say they are, and whose turn it is."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from torch_spahm._rounds.state import ClientId
from torch_spahm.strategies._replies import logger
from torch_spahm.strategies._wire import CLIENT_ID

_POLL_SECONDS = 0.2


class Nodes:
    """The nodes of one run. Node ids mean nothing in another run, so none of this is saved."""

    def __init__(self) -> None:
        self.connected: set[int] = set()
        self._client_ids: dict[int, str] = {}
        self._has_begun = False

    def wait_for(
        self, list_nodes: Callable[[], Iterable[int]], at_first: int, later: int, timeout: float
    ) -> None:
        """Wait for enough nodes. Too few at first is an error; later it only thins the round."""
        needed = later if self._has_begun else max(at_first, later)
        deadline = time.monotonic() + timeout
        self.connected = set(list_nodes())
        if len(self.connected) < needed:
            logger.info(
                "Waiting for nodes to connect: %d connected (minimum required: %d).",
                len(self.connected),
                needed,
            )
        while len(self.connected) < needed and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self.connected = set(list_nodes())
        if len(self.connected) < needed:
            problem = f"Expected {needed} nodes, got {len(self.connected)} within {timeout:g} s."
            if not self._has_begun:
                raise TimeoutError(
                    f"{problem} Start more nodes, raise wait_timeout, or lower min_available_nodes "
                    "and min_train_nodes."
                )
            logger.warning("%s Going on without the rest.", problem)
        self._has_begun = True

    def sample(self, fraction: float, at_least: int, seed: str) -> list[int]:
        """Draw connected nodes: the same clients in any run, once their client ids are known."""
        nodes = sorted(self.connected, key=lambda node: (self._client_ids.get(node, ""), node))
        size = min(len(nodes), max(int(len(nodes) * fraction), at_least))
        return random.Random(seed).sample(nodes, size)

    def client_id(self, node: int) -> ClientId:
        return self._client_ids.get(node, node)

    def disputes(self, claims: Mapping[int, str | None]) -> dict[int, str]:
        """Say which nodes may not have the client id they claim, and why."""
        holders = {name: n for n, name in self._client_ids.items() if n in self.connected}
        claimants = Counter(claims.values())
        return {
            node: f"another node also has the {CLIENT_ID} {name!r}; give each node its own"
            for node, name in claims.items()
            if name is not None
            and (holders[name] != node if name in holders else claimants[name] > 1)
        }

    def register(self, claims: Mapping[int, str | None]) -> None:
        """Record undisputed claims. A client id passes on from a node that has left."""
        named = {node: name for node, name in claims.items() if name is not None}
        moved = set(named.values())
        kept = {node: name for node, name in self._client_ids.items() if name not in moved}
        self._client_ids = kept | named
