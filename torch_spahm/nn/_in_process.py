"""Fusing networks that are all in this process."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import nn

from torch_spahm._rounds.in_process import make_clients, run_openly
from torch_spahm.errors import InputError
from torch_spahm.nn._aggregator import NetworkAggregator, Width
from torch_spahm.nn._client import NetworkClient
from torch_spahm.nn._fused import FusedNetwork


def fuse_models(
    networks: Iterable[nn.Module],
    class_counts: Iterable[Any] | None = None,
    data: Iterable[tuple[Any, Any]] | None = None,
    width: Width = None,
    *,
    shared: Collection[str] = (),
    input_shape: Sequence[int] | None = None,
    **options: Any,
) -> FusedNetwork:
    """Fuse trained networks of one structure, and of any widths. They are not changed.

    Args:
        networks: One module a client.
        class_counts: (J, C) each client's rows of each class. With them, a client has little say
            in a class that it has hardly seen.
        data: One pair ``(x, y)`` a client. Sums over them give the class counts, place the inputs
            that units are compared on, and refit the last layer.
        width: As `NetworkAggregator` takes it. By default each layer's is learned.
        shared: As `NetworkClient` takes it.
        input_shape: As `NetworkClient` takes it.
        **options: For `NetworkAggregator`, such as `seed`.

    Raises:
        InputError: Naming the client and the cause, such as a layer that cannot be fused.
    """

    def client(network: nn.Module, counts: Any, rows: Any) -> NetworkClient:
        if data is not None and not (isinstance(rows, tuple | list) and len(rows) == 2):
            raise InputError(f"data: expected a pair (x, y), got {type(rows).__name__}.")
        x, y = rows or (None, None)
        return NetworkClient(network, x, y, counts, shared=shared, input_shape=input_shape)

    if isinstance(networks, nn.Module) and not isinstance(networks, nn.ModuleList):
        raise InputError(f"Expected a list of networks, got one {type(networks).__name__}.")
    networks = list(networks)
    clients = make_clients(client, networks, class_counts=class_counts, data=data)
    aggregator = NetworkAggregator(
        width, **{"refinement_rounds": 2 * (data is not None), **options}
    )
    return FusedNetwork.from_arrays(run_openly(aggregator, clients), like=networks[0])
