"""One call that runs a whole federation on this machine and returns its result."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

from flwr.app import ArrayRecord, Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Result, Strategy
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from torch_spahm.errors import InputError
from torch_spahm.strategies._replies import logger, printable
from torch_spahm.strategies._simulation import internals
from torch_spahm.strategies._strategy import SPAHMStrategy


def simulate(
    server: ServerApp | Strategy,
    client: ClientApp,
    num_nodes: int,
    *,
    num_rounds: int | None = None,
    engine: Literal["embedded", "ray"] = "embedded",
    run_config: Mapping[str, bool | float | int | str] | None = None,
    client_resources: Mapping[str, float] | None = None,
    progress: bool | Progress = True,
    verbose: bool = False,
) -> Result:
    """Run a server and `num_nodes` clients, with ``partition-id`` from 0 to `num_nodes` - 1.

    Args:
        server: A ServerApp, or a strategy to start with no initial arrays.
        client: The ClientApp of every node.
        num_nodes: The number of nodes.
        num_rounds: The most rounds a strategy may take, by default its aggregator's `num_rounds`.
            A ServerApp sets its own.
        engine: "embedded" runs the nodes in turn in this process, and never times one out.
            "ray" runs them in parallel in Flower's simulation, on the cluster that `ray.init`
            has joined or else on this machine.
        run_config: Becomes ``context.run_config`` on both sides.
        client_resources: Ray's ``num_cpus`` (1 by default) and ``num_gpus`` (0) for each client.
        progress: Whether to show a bar on a terminal, or a running rich `Progress` to add it to.
        verbose: Whether to log each round. Warnings, such as a client left out, always show.

    Returns:
        The result of the strategy, or of the last `SPAHMStrategy` that the ServerApp started;
        an empty one if it started none.
    """
    _check(server, client, num_nodes, num_rounds, engine)
    with internals.explaining_failure():  # imported late, so that the strategy never depends on it
        from torch_spahm.strategies._simulation import embedded, grid, on_ray
    config = dict(run_config or {})
    results: list[Result] = []

    def serve(backend: grid.Engine) -> None:
        with internals.explaining_failure():
            nodes = grid.SimulationGrid(backend, bars)
        if isinstance(server, Strategy):
            needed = server.aggregator.num_rounds if isinstance(server, SPAHMStrategy) else 1
            nodes.result = server.start(nodes, ArrayRecord(), num_rounds=num_rounds or needed)
        else:
            run_id = nodes.run.run_id
            server(nodes, Context(run_id, internals.SERVER_NODE_ID, {}, RecordDict(), {**config}))
        results.append(nodes.result)

    with (
        nullcontext() if verbose else _warnings_only(),
        _progress_bars(progress) as bars,
        _with_causes(),
    ):
        if engine == "ray":
            resources = {"num_cpus": 1, "num_gpus": 0.0, **(client_resources or {})}
            on_ray.run_on_ray(serve, client, num_nodes, config, resources)
        else:
            embedded.run_embedded(serve, client, num_nodes, config)
    if not results:
        raise RuntimeError("The simulation stopped before the server finished; see the log.")
    return results[0]


def _check(
    server: object, client: object, num_nodes: int, num_rounds: int | None, engine: str
) -> None:
    if not isinstance(server, ServerApp | Strategy):
        raise TypeError(f"Expected a ServerApp or a Strategy as server, got {server!r}.")
    if not isinstance(client, ClientApp):
        raise TypeError(f"Expected a ClientApp as client, got {client!r}. See client_app().")
    if engine not in ("embedded", "ray"):
        raise InputError(f"Expected 'embedded' or 'ray' as engine, got {engine!r}.")
    if num_nodes < 1:
        raise InputError(f"Expected num_nodes of at least 1, got {num_nodes}.")
    if num_rounds is not None and isinstance(server, ServerApp):
        raise InputError("A ServerApp sets its own num_rounds. Pass it through run_config.")
    if num_rounds is not None and num_rounds < 1:
        raise InputError(f"Expected num_rounds of at least 1, got {num_rounds}.")


def _progress_bars(progress: bool | Progress) -> AbstractContextManager[Progress]:
    if isinstance(progress, Progress):
        return nullcontext(progress)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    is_seen = progress and (console.is_terminal or console.is_jupyter)
    return bars if is_seen else nullcontext(bars)


@contextmanager
def _with_causes() -> Iterator[None]:
    """Add to a failure the last error at a site in this process, which the server is not told."""
    causes: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if error := getattr(record, "site_error", None):
            causes[:] = [f"{type(error).__name__}: {error}"]
        return True

    logger.addFilter(note)
    try:
        yield
    except InputError as error:
        if causes:
            error.args = (f"{error} The last error at a site was {printable(causes[0])}",)
        raise
    finally:
        logger.removeFilter(note)


@contextmanager
def _warnings_only() -> Iterator[None]:
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)
