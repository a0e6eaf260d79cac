"""SPAHM as a strategy of Flower's message API."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from torch_spahm._arrays import as_tensors
from torch_spahm._rounds.client import STAGE
from torch_spahm._rounds.masks.server import Ask
from torch_spahm._storage import PathLike
from torch_spahm.aggregation import Aggregator, Outcome
from torch_spahm.families import Family
from torch_spahm.prior import BetaBernoulli
from torch_spahm.strategies import _options as options
from torch_spahm.strategies._messages import Messages
from torch_spahm.strategies._metrics import combine_reports
from torch_spahm.strategies._replies import logger
from torch_spahm.strategies._server import Server
from torch_spahm.strategies._wire import Limits, encode

MetricsFn = Callable[[list[RecordDict], str], MetricRecord]


class Simulated:
    """Marks a grid that has all its nodes from the start, and catches the run's `result`."""

    result: Result


class SPAHMStrategy(Strategy):
    """Fuses clients' sets of atoms, which may differ in size and order.

    A train reply needs only ``content["arrays"]["atoms"]``, (L_j, D). Later messages carry the
    fused ``"atoms"`` (L, D), their lasting ``"atom_ids"`` (L,) and, for a client that has
    contributed, its ``"assignment"`` (L_j,). A faulty client is logged and left out of the round.

    The arguments up to `evaluate_metrics_aggr_fn` are FedAvg's. `weighted_by_key` weights the
    clients' metrics only, never their atoms. A metric that is not finite, or that lacks a weight
    when others have one, is left out of the mean.

    Args:
        aggregator: The kind of model. By default plain atoms, matched in every round with
            `family`, `prior`, `seed` and `device` as in `torch_spahm.fuse`.
        min_replies: A round with fewer usable replies keeps the previous result. By default 2,
            or 1 if `min_train_nodes` is.
        max_retries: In a stage that needs every client, such as a sum, how many further rounds
            to ask one that fails before going on without it.
        wait_timeout: Seconds to wait for nodes to connect, and never more than `start`'s timeout.
            Without `min_available_nodes` by then, the first round raises `TimeoutError`. Later
            ones wait only for `min_train_nodes` or `min_evaluate_nodes`, and then go on.
        limits: The most that one reply may hold.
        checkpoint_dir: A folder to write after every round, and to resume from.
        roll_call: Whether to ask each new node for its client id before sampling, so that the
            sample does not depend on node ids. Always done with a `checkpoint_dir`.
        deliver: Whether `start` ends by sending the result to every node that lacks it.
    """

    _server: Server
    _messages: Messages
    _ask: Ask | None = None  # of the round that is being played

    def __init__(
        self,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: MetricsFn | None = None,
        evaluate_metrics_aggr_fn: MetricsFn | None = None,
        *,
        aggregator: Aggregator | None = None,
        family: Family | None = None,
        prior: BetaBernoulli | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
        min_replies: int | None = None,
        max_retries: int = 2,
        wait_timeout: float = 300.0,
        limits: Limits | None = None,
        checkpoint_dir: PathLike | None = None,
        roll_call: bool = False,
        deliver: bool = True,
    ) -> None:
        options.check_fractions(fraction_train=fraction_train, fraction_evaluate=fraction_evaluate)
        options.check_not_negative(
            min_train_nodes=min_train_nodes,
            min_evaluate_nodes=min_evaluate_nodes,
            min_available_nodes=min_available_nodes,
            wait_timeout=wait_timeout,
        )
        self.fraction_train = fraction_train
        self.fraction_evaluate = fraction_evaluate
        self.min_train_nodes = min_train_nodes
        self.min_evaluate_nodes = min_evaluate_nodes
        self.min_available_nodes = min_available_nodes
        self.weighted_by_key = weighted_by_key
        self.arrayrecord_key = arrayrecord_key
        self.configrecord_key = configrecord_key
        self.train_metrics_aggr_fn = train_metrics_aggr_fn
        self.evaluate_metrics_aggr_fn = evaluate_metrics_aggr_fn
        self.aggregator = options.choose_aggregator(aggregator, family, prior, seed, device)
        self.limits = Limits() if limits is None else limits
        rules = options.choose_rules(min_replies, min_train_nodes, max_retries, self.limits)
        self.min_replies, self.max_retries = rules.min_replies, max_retries
        self.wait_timeout = wait_timeout
        self.checkpoint_dir = checkpoint_dir
        self.roll_call = roll_call or checkpoint_dir is not None
        self.deliver = deliver
        self._begin_run(3600, has_spare_rounds=False)  # the default of Flower's own loop

    def summary(self) -> None:
        """Log the strategy's settings."""
        logger.info("\t├──> Aggregator: %s", type(self.aggregator).__name__)
        logger.info(
            "\t├──> Fraction: train (%.2f) | evaluate (%.2f)",
            self.fraction_train,
            self.fraction_evaluate,
        )
        logger.info(
            "\t├──> Minimum nodes: train (%d) | evaluate (%d) | available (%d) | replies (%d)",
            self.min_train_nodes,
            self.min_evaluate_nodes,
            self.min_available_nodes,
            self.min_replies,
        )
        logger.info("\t└──> Checkpoints: %s", self.checkpoint_dir or "none")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Ask a sample of nodes for the next stage, or nobody if no stage is left.

        The strategy keeps its own state: `arrays` only serves as the first one.
        """
        self._server.begin_with(as_tensors(arrays))
        if (stage := self._server.stage) is None:
            return []
        server, settings = self._server, {**config, STAGE: stage}
        self._ask = partial(self._messages.ask, grid, server_round, settings)
        nodes = self._sample("train", server_round, grid, self.fraction_train, self.min_train_nodes)
        return self._messages.address(
            "train", server_round, nodes, server.request(stage), settings, server.notes_for
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the new result, or None if the previous one stands, and the round's metrics."""
        if self._server.stage is None:
            return None, None
        contents = self._messages.collect("train", server_round, replies)
        uploads = contents.read(lambda c: self._messages.read_upload(c, server_round, self.limits))
        rules = options.choose_rules(self.min_replies, 0, self.max_retries, self.limits)
        # In the caller's own loop, a client that never answers must not use up the rounds.
        rules = replace(rules, await_newcomers=self._has_spare_rounds)
        aggregated, counts = self._server.play(server_round, uploads, rules, self._ask)
        used = {node: contents.accepted[node] for node in uploads.accepted}
        metrics, _ = self._combine(used, self.train_metrics_aggr_fn)
        metrics |= counts | {"download-bytes": self._messages.download_bytes}
        if not aggregated:
            return None, MetricRecord(metrics)
        self._messages.up_to_date.clear()
        return self._result(), MetricRecord(metrics)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Send a sample of nodes the result and their assignments, once there is a fused set."""
        server = self._server
        server.begin_with(as_tensors(arrays))
        if not (server.state.matches or "atoms" in server.state.arrays):
            return []
        sample = self._sample(
            "evaluate", server_round, grid, self.fraction_evaluate, self.min_evaluate_nodes
        )
        nodes = [node for node in sample if node not in self._messages.train_only]
        return self._messages.address("evaluate", server_round, nodes, server.result(), {**config})

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Return the clients' combined metrics, or None if none was asked."""
        contents = self._messages.collect("evaluate", server_round, replies)
        if not (contents.accepted or contents.rejected):
            return None
        metrics, faults = self._combine(contents.accepted, self.evaluate_metrics_aggr_fn)
        for node, reason in faults.items():
            contents.reject(node, reason)
        metrics |= contents.report("aggregate_evaluate")
        return MetricRecord(metrics | {"download-bytes": self._messages.download_bytes})

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int = 3,
        timeout: float | None = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run up to round `num_rounds`, or until the aggregator has nothing left to ask.

        The arguments are those of Flower's `Strategy.start`. Each call is a new run, which
        resumes from the checkpoint if there is one. A round that ends by waiting for a client
        does not count towards `num_rounds`. The result's `arrays` also have the `clients`,
        `assignments`, `matches`, `lost` and `skipped` of an `Outcome`.

        Raises:
            TimeoutError: If fewer than `min_available_nodes` connect in time.
            InputError: If the run ends with no result, saying why its last round failed.
        """
        logger.info("Starting %s strategy:", type(self).__name__)
        self.summary()
        self._begin_run(timeout, has_spare_rounds=True)
        server, messages, result = self._server, self._messages, Result()
        vars(result.arrays).update(vars(Outcome({}, [], {})))
        arrays = initial_arrays or ArrayRecord()
        train_config = train_config or ConfigRecord()
        evaluate_config = evaluate_config or ConfigRecord()
        server.begin_with(as_tensors(arrays))

        def last_round() -> int:
            return num_rounds + server.state.num_retries

        def evaluate_centrally(server_round: int) -> None:
            if evaluate_fn and (metrics := evaluate_fn(server_round, arrays)) is not None:
                result.evaluate_metrics_serverapp[server_round] = metrics

        if current := server.state.server_round:
            logger.info("Resuming after round %d", current)
            arrays = result.arrays = self._result()
            if current >= last_round() or server.stage is None:
                logger.warning(
                    "No client will train: the checkpoint in %s already holds round %d. "
                    "Use an empty folder to start afresh.",
                    self.checkpoint_dir,
                    current,
                )
        evaluate_centrally(current)
        while current < last_round() and server.stage is not None:
            current += 1
            logger.info("[ROUND %d/%d] %s", current, last_round(), server.stage)
            asked = self.configure_train(current, arrays, train_config, grid)
            fused, metrics = self.aggregate_train(current, messages.exchange(grid, asked))
            if fused is not None:
                arrays = result.arrays = fused
            _record(result.train_metrics_clientapp, current, metrics)
            asked = self.configure_evaluate(current, arrays, evaluate_config, grid)
            metrics = self.aggregate_evaluate(current, messages.exchange(grid, asked))
            _record(result.evaluate_metrics_clientapp, current, metrics)
            evaluate_centrally(current)

        if any(isinstance(client, int) for client in server.state.failed):
            messages.call_roll(grid, current)  # so that `lost` can name them
        server.conclude()
        if result.arrays:
            result.arrays = self._result()
        if self.deliver and server.has_result:
            self._wait_for_nodes(grid, current, at_least=0)
            counts = messages.deliver(grid, evaluate_config)
            result.train_metrics_clientapp.setdefault(current, MetricRecord()).update(counts)
        if isinstance(grid, Simulated):
            grid.result = result
        return result

    def _begin_run(self, timeout: float | None, has_spare_rounds: bool) -> None:
        self._has_spare_rounds = has_spare_rounds
        self._server = Server(self.aggregator, self.checkpoint_dir)
        self._messages = Messages(
            self._server, self.arrayrecord_key, self.configrecord_key, timeout
        )

    def _result(self) -> ArrayRecord:
        outcome = self._server.result()
        record = encode(outcome)
        # As attributes and not arrays, so that they never travel to a client with the record.
        vars(record).update(vars(outcome))
        return record

    def _wait_for_nodes(self, grid: Grid, server_round: int, at_least: int) -> None:
        timeout = 0 if isinstance(grid, Simulated) else self._messages.timeout
        wait = self.wait_timeout if timeout is None else min(self.wait_timeout, timeout)
        self._server.nodes.wait_for(grid.get_node_ids, self.min_available_nodes, at_least, wait)
        # A client that is missed may be back on a new node.
        if self.roll_call or self._server.state.awaited or self._server.state.absent:
            self._messages.call_roll(grid, server_round)

    def _sample(
        self, kind: str, server_round: int, grid: Grid, fraction: float, at_least: int
    ) -> list[int]:
        if fraction == 0:
            return []
        self._wait_for_nodes(grid, server_round, at_least)
        if kind == "train" and self._ask:
            self._server.prepare_masks(server_round, self._ask, self.min_replies)
        nodes = self._server.sample(kind, server_round, fraction, at_least)
        connected = len(self._server.nodes.connected)
        logger.info("configure_%s: Sampled %d nodes (out of %d)", kind, len(nodes), connected)
        return nodes

    def _combine(
        self, contents: dict[int, RecordDict], custom: MetricsFn | None
    ) -> tuple[dict, dict[int, str]]:
        reports = {
            node: {k: v for record in content.metric_records.values() for k, v in record.items()}
            for node, content in contents.items()
        }
        key = self.weighted_by_key
        own_way = (lambda nodes: custom([contents[n] for n in nodes], key)) if custom else None
        return combine_reports(reports, key, own_way)


def _record(
    history: dict[int, MetricRecord], server_round: int, metrics: MetricRecord | None
) -> None:
    if metrics is not None:
        logger.info("\t└──> Aggregated MetricRecord: %s", metrics)
        history[server_round] = metrics
