"""The Ray engine: Flower's own simulation, with its calls to the outside switched off."""

import functools
import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from torch_spahm.strategies._client import answer_the_request
from torch_spahm.strategies._nodes import Nodes
from torch_spahm.strategies._replies import logger
from torch_spahm.strategies._simulation import internals
from torch_spahm.strategies._simulation.grid import Engine
from torch_spahm.strategies._simulation.internals import overriding, server_identity

_REGISTRATION_SECONDS = 300


class _Configured(ClientApp):
    """Hands a ClientApp the run config, which `run_simulation` leaves empty."""

    def __init__(self, app: ClientApp, run_config: dict) -> None:
        super().__init__()
        self._app = app
        self._run_config = run_config

    def __call__(self, message: Message, context: Context) -> Message:
        configured = replace(context, run_config=dict(self._run_config))
        reply = answer_the_request(message, configured, self._app)
        context.state = configured.state
        return reply


def run_on_ray(
    serve: Callable[[Engine], None],
    app: ClientApp,
    num_nodes: int,
    run_config: dict,
    client_resources: dict[str, Any],
) -> None:
    if importlib.util.find_spec("ray") is None:
        raise ImportError("engine='ray' needs Ray: pip install 'torch-spahm[ray]'")
    with internals.explaining_failure():
        from flwr.simulation import run_simulation  # sets switches that Ray reads on import

        # Flower reads this once, on import, and sends from a thread that outlives this call.
        telemetry = internals.find("event", "supercore.telemetry", "common.telemetry").__module__
        if not hasattr(sys.modules[telemetry], "FLWR_TELEMETRY_ENABLED"):
            raise AttributeError("its telemetry has no known switch")
        vars(sys.modules[telemetry])["FLWR_TELEMETRY_ENABLED"] = "0"
    import ray

    server = ServerApp()

    @server.main()
    def main(grid: Grid, _: Context) -> None:
        Nodes().wait_for(grid.get_node_ids, num_nodes, 0, _REGISTRATION_SECONDS)
        serve(grid)

    if not ray.is_initialized():
        _start_local_ray()
    logger.addFilter(_is_not_deprecation)
    try:
        with server_identity():
            backend = {"client_resources": client_resources}
            run_simulation(server, _Configured(app, run_config), num_nodes, backend_config=backend)
    finally:
        logger.removeFilter(_is_not_deprecation)
        ray.shutdown()


def _start_local_ray() -> None:
    import ray
    from ray._private import ray_constants

    workers = {"PYTHONPATH": os.pathsep.join(sys.path), "HOME": str(Path.home())}
    # Whatever its usage-stats switch says, Ray asks cloud metadata addresses which cloud it is
    # on, unless its home holds this file. Its services read it a little after they start.
    home = Path(_scratch_home().name)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    switches = {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: listen on loopback only
        "FLWR_TELEMETRY_ENABLED": "0",
    }
    # Ray has already read its cluster switch, on import.
    with _environment(switches), overriding(ray_constants, ENABLE_RAY_CLUSTER=False):
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            runtime_env={"env_vars": workers},
        )


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.update(before)
        for name in values.keys() - before.keys():
            os.environ.pop(name, None)


@functools.cache
def _scratch_home() -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts until this process ends."""
    return tempfile.TemporaryDirectory(prefix="torch-spahm-ray-")


def _is_not_deprecation(record: logging.LogRecord) -> bool:
    """Drop Flower's advice against `run_simulation`, which the caller can do nothing about."""
    return "`run_simulation` function is deprecated" not in record.getMessage()
