"""SPAHM as a strategy of Flower's older API, for clients written as a `NumPyClient`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from torch_spahm._storage import PathLike
from torch_spahm.aggregation import Aggregator, Arrays
from torch_spahm.errors import InputError
from torch_spahm.families import Family
from torch_spahm.prior import BetaBernoulli
from torch_spahm.strategies import _options as options
from torch_spahm.strategies import _wire as wire
from torch_spahm.strategies._federation import Federation
from torch_spahm.strategies._inbox import Inbox
from torch_spahm.strategies._metrics import average, check_reports
from torch_spahm.strategies._uploads import Upload

ConfigFn = Callable[[int], dict[str, Scalar]]

_NAMES = "array-names"  # this API sends bare lists, so their names travel beside them
_WEIGHT = "num-examples"


class LegacySPAHMStrategy(Strategy):
    """`SPAHMStrategy` for `flwr.server.strategy` and `NumPyClient`.

    `fit` returns ``[atoms]``, (L_j, D). After a match, `fit` and `evaluate` receive the fused
    atoms first, then the client's assignment if it has contributed, then the other arrays;
    ``config["array-names"]`` names them all, separated by commas. Only evaluation carries the
    last round's result to the clients.

    The arguments up to `on_evaluate_config_fn` are the legacy FedAvg's; the rest are
    `SPAHMStrategy`'s.
    """

    def __init__(
        self,
        *,
        fraction_fit: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_fit_clients: int = 2,
        min_evaluate_clients: int = 2,
        min_available_clients: int = 2,
        on_fit_config_fn: ConfigFn | None = None,
        on_evaluate_config_fn: ConfigFn | None = None,
        aggregator: Aggregator | None = None,
        family: Family | None = None,
        prior: BetaBernoulli | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
        min_replies: int | None = None,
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
        self._min_available = min_available_clients
        self._wait_timeout = wait_timeout
        self._limits = options.choose_limits(limits)
        self._federation = Federation(
            options.choose_aggregator(aggregator, family, prior, seed, device),
            options.choose_min_replies(min_replies, min_fit_clients),
            checkpoint_dir,
        )
        # This API counts rounds from 1 again after a resume.
        self._rounds_before = self._federation.ledger.server_round
        self._asked: list[int] = []
        self._download_bytes = 0.0

    @property
    def arrays(self) -> Arrays:
        """The latest result, which this API's `History` does not keep."""
        return self._federation.result()

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Start from the checkpoint or from nothing, never from one client's atoms."""
        return _pack(_serialise(self.arrays))[0]

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Ask a sample of clients for the next stage, or nobody if no stage is left."""
        if (stage := self._federation.stage) is None:
            return []
        shared = self._federation.request(stage)
        orders = self._address("train", server_round, client_manager, shared)
        return [(to, FitIns(sent, config | {wire.STAGE: stage})) for to, sent, config in orders]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Return the new result, or None if the previous one stands, and the round's metrics."""
        server_round += self._rounds_before
        inbox = self._inbox(results, failures)
        for proxy, reply in results:
            try:
                upload = Upload.read(_unpack(reply), reply.metrics, server_round, self._limits)
                inbox.sound[_node(proxy)] = upload
            except InputError as error:
                inbox.reject(_node(proxy), error)
        aggregated, counts = self._federation.play(server_round, inbox, self._limits)
        reports = {_node(p): _report(reply) for p, reply in results if _node(p) in inbox.sound}
        faults = check_reports(reports, _WEIGHT)
        metrics = average([reports[node] for node in reports.keys() - faults.keys()], _WEIGHT)
        metrics |= counts | {"download-bytes": self._download_bytes}
        return _pack(_serialise(self.arrays))[0] if aggregated else None, metrics

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Send a sample of clients the result and their assignments, once there is a fused set."""
        if not self._federation.has_result:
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
        inbox = self._inbox(results, failures)
        inbox.sound = {_node(p): _report(reply) | {"loss": reply.loss} for p, reply in results}
        for node, reason in check_reports(inbox.sound, _WEIGHT).items():
            inbox.reject(node, reason)
        metrics = average(list(inbox.sound.values()), _WEIGHT) | inbox.report("aggregate_evaluate")
        return metrics.pop("loss", None), metrics

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        """Evaluate nothing on the server. Override this to do so, reading `arrays`."""

    def _address(
        self, kind: str, server_round: int, manager: ClientManager, shared: Arrays
    ) -> list[tuple[ClientProxy, Parameters, dict[str, Scalar]]]:
        fraction, at_least, config_fn = self._plans[kind]
        if fraction == 0:
            return []
        server_round += self._rounds_before
        roster = self._federation.roster
        proxies: dict[int, ClientProxy] = {}

        def list_nodes() -> Iterable[int]:
            proxies.clear()
            proxies.update({_node(proxy): proxy for proxy in list(manager.all().values())})
            return proxies

        roster.gather(list_nodes, self._min_available, at_least, self._wait_timeout)
        seed = f"{self._federation.aggregator.seed} {kind} {server_round}"
        self._asked = roster.sample(fraction, at_least, seed)
        common, orders = _serialise(shared), []
        settings = {**(config_fn(server_round) if config_fn else {}), wire.ROUND: server_round}
        for node in self._asked:
            payloads, config = dict(common), dict(settings)
            if upload := self._federation.upload_of(node):
                payloads |= _serialise({"assignment": upload.assignment})
                config[wire.UPLOAD_ROUND] = upload.server_round
            sent, config[_NAMES] = _pack(payloads)
            orders.append((proxies[node], sent, config))
        self._download_bytes = fmean([sum(map(len, sent.tensors)) for _, sent, _ in orders] or [0])
        return orders

    def _inbox(self, results: Sequence[tuple[ClientProxy, Any]], failures: list) -> Inbox[Any]:
        # An exception in `failures` does not say whose it is.
        causes = sorted({str(f[1].status if isinstance(f, tuple) else f) for f in failures})
        silent = set(self._asked) - {_node(proxy) for proxy, _ in results}
        return Inbox({}, dict.fromkeys(silent, f"no result; this round's failures: {causes}"))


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


def _report(reply: FitRes | EvaluateRes) -> dict[str, Any]:
    numbers = {k: v for k, v in reply.metrics.items() if isinstance(v, int | float)}
    numbers.pop(wire.CLIENT_ID, None)
    return numbers | {_WEIGHT: reply.num_examples}
