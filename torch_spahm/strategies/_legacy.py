"""SPAHM as a strategy of Flower's older API, for clients written as a `NumPyClient`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    parameters_to_ndarrays,
)
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from torch_spahm._arrays import as_tensors
from torch_spahm._rounds.client import ROUND, STAGE
from torch_spahm._storage import PathLike
from torch_spahm.aggregation import Aggregator, Arrays, Outcome
from torch_spahm.errors import InputError
from torch_spahm.families import Family
from torch_spahm.prior import BetaBernoulli
from torch_spahm.strategies import _options as options
from torch_spahm.strategies import _wire as wire
from torch_spahm.strategies._metrics import combine_reports
from torch_spahm.strategies._replies import Replies
from torch_spahm.strategies._server import Received, Server

Metrics = dict[str, Scalar]
ConfigFn = Callable[[int], Metrics]
EvaluateFn = Callable[[int, list[np.ndarray], Metrics], tuple[float, Metrics] | None]
MetricsFn = Callable[[list[tuple[int, Metrics]]], Metrics]

_NAMES = "array-names"  # this API sends bare lists, so their names travel beside them
_WEIGHT = "num-examples"


class LegacySPAHMStrategy(Strategy):
    """`SPAHMStrategy` for `flwr.server.strategy` and `NumPyClient`.

    `fit` returns ``[atoms]``, (L_j, D). After a match, `fit` and `evaluate` receive the fused
    atoms first, then the client's assignment if it has contributed, then the other arrays;
    ``config["array-names"]`` names them all, separated by commas. Only evaluation carries the
    last round's result to the clients, so keep `fraction_evaluate` at 1. A client that sends more
    than atoms names its arrays in its metrics, under that same key, where it may also give its
    ``client-id``. After a resume, ``ServerConfig(num_rounds=...)`` counts further rounds.

    The arguments up to `inplace`, which has no effect here, are the legacy FedAvg's; the rest are
    `SPAHMStrategy`'s. `evaluate_fn` gets what a client would, without an assignment, once there
    is a fused set. The first of the `initial_parameters` serves as that until the first match.
    """

    def __init__(
        self,
        *,
        fraction_fit: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_fit_clients: int = 2,
        min_evaluate_clients: int = 2,
        min_available_clients: int = 2,
        evaluate_fn: EvaluateFn | None = None,
        on_fit_config_fn: ConfigFn | None = None,
        on_evaluate_config_fn: ConfigFn | None = None,
        accept_failures: bool = True,
        initial_parameters: Parameters | None = None,
        fit_metrics_aggregation_fn: MetricsFn | None = None,
        evaluate_metrics_aggregation_fn: MetricsFn | None = None,
        inplace: bool = True,
        aggregator: Aggregator | None = None,
        family: Family | None = None,
        prior: BetaBernoulli | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
        min_replies: int | None = None,
        max_retries: int = 2,
        wait_timeout: float = 300.0,
        limits: wire.Limits | None = None,
        checkpoint_dir: PathLike | None = None,
    ) -> None:
        options.check_fractions(fraction_fit=fraction_fit, fraction_evaluate=fraction_evaluate)
        options.check_not_negative(
            min_fit_clients=min_fit_clients,
            min_evaluate_clients=min_evaluate_clients,
            min_available_clients=min_available_clients,
            wait_timeout=wait_timeout,
        )
        self._plans = {
            "train": (fraction_fit, min_fit_clients, on_fit_config_fn),
            "evaluate": (fraction_evaluate, min_evaluate_clients, on_evaluate_config_fn),
        }
        self._evaluate_fn, self._accept_failures = evaluate_fn, accept_failures
        self._combine_fit = fit_metrics_aggregation_fn
        self._combine_evaluate = evaluate_metrics_aggregation_fn
        self._min_available, self._wait_timeout = min_available_clients, wait_timeout
        self._limits = wire.Limits() if limits is None else limits
        self._rules = options.choose_rules(min_replies, min_fit_clients, max_retries, self._limits)
        aggregator = options.choose_aggregator(aggregator, family, prior, seed, device)
        self._server = Server(aggregator, checkpoint_dir)
        first = enumerate(parameters_to_ndarrays(initial_parameters) if initial_parameters else ())
        self._server.begin_with(
            as_tensors({f"initial-{i:03}" if i else "atoms": v for i, v in first})
        )
        # This API counts rounds from 1 again after a resume.
        self._rounds_before = self._server.state.server_round
        self._asked: list[int] = []
        self._download_bytes = 0.0

    @property
    def arrays(self) -> Outcome:
        """The latest result, which this API's `History` does not keep."""
        return self._server.result()

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Start from the checkpoint or from nothing, never from one client's atoms."""
        return _pack(_serialise(self.arrays))[0]

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Ask a sample of clients for the next stage, or nobody if no stage is left."""
        if (stage := self._server.stage) is None:
            return []
        shared = self._server.request(stage)
        orders = self._address("train", server_round, client_manager, shared)
        if self._server.state.awaited and not orders:
            # Flower cancels a round that asks nobody, so the wait would never end.
            rules = replace(self._rules, max_retries=0)
            self._server.play(self._server.state.server_round, Replies(), rules)
            return self.configure_fit(server_round, parameters, client_manager)
        return [(to, FitIns(sent, config | {STAGE: stage})) for to, sent, config in orders]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Return the new result, or None if the previous one stands, and the round's metrics."""
        server_round += self._rounds_before

        def read(reply: FitRes) -> Received:
            upload = wire.read_upload(_unpack(reply), server_round, self._limits)
            size = sum(map(len, reply.parameters.tensors))
            return Received(upload, wire.read_client_id(reply.metrics), size)

        replies, rules = self._sort(results, failures), self._rules
        if not self._accept_failures:
            everyone = len(self._asked) + len(self._server.state.pending)
            rules = replace(rules, min_replies=max(rules.min_replies, everyone))
        uploads = replies.read(read)
        aggregated, counts = self._server.play(server_round, uploads, rules)
        used = {node: replies.accepted[node] for node in uploads.accepted}
        metrics, _ = _combine(used, self._combine_fit)
        metrics |= counts | {"download-bytes": self._download_bytes}
        return _pack(_serialise(self.arrays))[0] if aggregated else None, metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Send a sample of clients the result and their assignments, once there is a fused set."""
        if not self._server.has_result:
            return []
        orders = self._address("evaluate", server_round, client_manager, self.arrays)
        return [(to, EvaluateIns(sent, config)) for to, sent, config in orders]

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Return the weighted means of the clients' losses and other metrics."""
        replies = self._sort(results, failures)
        metrics, faults = _combine(replies.accepted, self._combine_evaluate)
        loss = _combine(replies.accepted, None)[0].get("loss")
        for node, reason in faults.items():
            replies.reject(node, reason)
        if self._combine_evaluate is None:
            metrics.pop("loss", None)
        counts: dict[str, Any] = replies.report("aggregate_evaluate")
        if replies.rejected and not self._accept_failures:
            return None, counts
        return loss, metrics | counts

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        """Call `evaluate_fn` on the latest result, if there is one."""
        if self._evaluate_fn is None or not (self._server.has_result or "atoms" in self.arrays):
            return None
        sent, names = _pack(_serialise(self.arrays))
        server_round += self._rounds_before
        return self._evaluate_fn(server_round, parameters_to_ndarrays(sent), {_NAMES: names})

    def _address(
        self, kind: str, server_round: int, manager: ClientManager, shared: Arrays
    ) -> list[tuple[ClientProxy, Parameters, dict[str, Scalar]]]:
        fraction, at_least, config_fn = self._plans[kind]
        if fraction == 0:
            return []
        server_round += self._rounds_before
        proxies: dict[int, ClientProxy] = {}

        def list_nodes() -> Iterable[int]:
            proxies.clear()
            proxies.update({_node(proxy): proxy for proxy in list(manager.all().values())})
            return proxies

        self._server.nodes.wait_for(list_nodes, self._min_available, at_least, self._wait_timeout)
        self._asked = self._server.sample(kind, server_round, fraction, at_least)
        common, orders = _serialise(shared), []
        settings = {**(config_fn(server_round) if config_fn else {}), ROUND: server_round}
        for node in self._asked:
            assignments, rounds = self._server.assignments_of(node)
            sent, names = _pack(common | _serialise(assignments))
            orders.append((proxies[node], sent, {**settings, **rounds, _NAMES: names}))
        self._download_bytes = fmean([sum(map(len, sent.tensors)) for _, sent, _ in orders] or [0])
        return orders

    def _sort(self, results: Sequence[tuple[ClientProxy, Any]], failures: list) -> Replies[Any]:
        # An exception in `failures` does not say whose it is.
        causes = sorted({str(f[1].status if isinstance(f, tuple) else f) for f in failures})
        accepted = {_node(proxy): reply for proxy, reply in results}
        silent = set(self._asked) - accepted.keys()
        return Replies(
            accepted, dict.fromkeys(silent, f"no result; this round's failures: {causes}")
        )


def _node(proxy: ClientProxy) -> int:
    """Proxies made by `start_server` have no node id, only a `cid`, which may be any text."""
    return int(proxy.cid) if proxy.cid.isdecimal() else int.from_bytes(proxy.cid.encode())


def _serialise(arrays: Mapping[str, Any]) -> dict[str, bytes]:
    return {name: array.data for name, array in wire.encode(arrays).items()}


def _pack(payloads: Mapping[str, bytes]) -> tuple[Parameters, str]:
    names = sorted(payloads, key=lambda name: (name != "atoms", name != "assignment", name))
    return Parameters([payloads[name] for name in names], "numpy.ndarray"), ",".join(names)


def _unpack(reply: FitRes) -> dict[str, bytes]:
    names, payloads = str(reply.metrics.get(_NAMES, "atoms")).split(","), reply.parameters.tensors
    if len(names) != len(payloads):
        raise InputError(f"expected the arrays {names}, got {len(payloads)}; see {_NAMES!r}")
    return dict(zip(names, payloads, strict=True))


def _combine(replies: Mapping[int, Any], custom: MetricsFn | None) -> tuple[dict, dict[int, str]]:
    """Combine the metrics of `FitRes` or `EvaluateRes`, with the latter's loss among them."""
    reports = {}
    for node, reply in replies.items():
        numbers = {k: v for k, v in reply.metrics.items() if isinstance(v, int | float)}
        numbers.pop(wire.CLIENT_ID, None)
        loss = {"loss": reply.loss} if isinstance(reply, EvaluateRes) else {}
        reports[node] = numbers | loss | {_WEIGHT: reply.num_examples}
    pairs = {node: (reply.num_examples, reply.metrics) for node, reply in replies.items()}
    own_way = (lambda nodes: custom([pairs[node] for node in nodes])) if custom else None
    return combine_reports(reports, _WEIGHT, own_way)
