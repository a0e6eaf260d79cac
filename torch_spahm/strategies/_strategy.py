"""SPAHM as a strategy of Flower's message API."""

from collections.abc import Callable, Iterable

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from torch_spahm._storage import PathLike
from torch_spahm.aggregation import Aggregator
from torch_spahm.families import Family
from torch_spahm.prior import BetaBernoulli
from torch_spahm.strategies import _options as options
from torch_spahm.strategies._courier import Courier, MetricsFn, combine_metrics
from torch_spahm.strategies._federation import Federation
from torch_spahm.strategies._grids import SimulationGrid
from torch_spahm.strategies._inbox import logger
from torch_spahm.strategies._wire import STAGE, Limits, encode, to_tensors


class SPAHMStrategy(Strategy):
    """Fuses clients' sets of atoms, which may differ in size and order.

    A train reply needs only ``content["arrays"]["atoms"]``, (L_j, D). Later messages carry the
    fused ``"atoms"`` (L, D), their lasting ``"atom_ids"`` (L,) and, for a client that has
    contributed, its ``"assignment"`` (L_j,). A faulty client is logged and left out of the round.

    The arguments up to `evaluate_metrics_aggr_fn` are FedAvg's. `weighted_by_key` weights the
    clients' metrics only, never their atoms.

    Args:
        aggregator: The kind of model. By default plain atoms, matched in every round with
            `family`, `prior`, `seed` and `device` as in `torch_spahm.fuse`.
        min_replies: A round with fewer sound replies keeps the previous result. By default 2,
            or 1 if `min_train_nodes` is.
        wait_timeout: Seconds to wait for nodes to connect, and never more than `start`'s timeout.
        limits: The most that one reply may hold.
        checkpoint_dir: A folder to write after every round, and to resume from.
        roll_call: Whether to ask each new node for its client id before sampling, so that the
            sample does not depend on node ids. Always done with a `checkpoint_dir`.
        deliver: Whether `start` ends by sending the result to every node that lacks it.
    """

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
        self.min_replies = options.choose_min_replies(min_replies, min_train_nodes)
        self.wait_timeout = wait_timeout
        self.limits = options.choose_limits(limits)
        self.checkpoint_dir = checkpoint_dir
        self.roll_call = roll_call or checkpoint_dir is not None
        self.deliver = deliver
        self._begin_run(wait_timeout)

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
        self._federation.begin_with(to_tensors(arrays))
        if (stage := self._federation.stage) is None:
            return []
        nodes = self._sample("train", server_round, grid, self.fraction_train, self.min_train_nodes)
        shared = self._federation.request(stage)
        return self._courier.address("train", server_round, nodes, shared, {**config, STAGE: stage})

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the new result, or None if the previous one stands, and the round's metrics."""
        if self._federation.stage is None:
            return None, None
        contents = self._courier.collect("train", server_round, replies)
        uploads = self._courier.read_uploads(contents, server_round, self.limits)
        aggregated, counts = self._federation.play(server_round, uploads, self.limits)
        sound = {node: contents.sound[node] for node in uploads.sound}
        metrics, _ = combine_metrics(sound, self.weighted_by_key, self.train_metrics_aggr_fn)
        metrics |= counts | {"download-bytes": self._courier.download_bytes}
        if not aggregated:
            return None, MetricRecord(metrics)
        self._courier.up_to_date.clear()
        return encode(self._federation.result()), MetricRecord(metrics)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Send a sample of nodes the result and their assignments, once there is a fused set."""
        federation = self._federation
        federation.begin_with(to_tensors(arrays))
        if "atoms" not in federation.ledger.state:
            return []
        sample = self._sample(
            "evaluate", server_round, grid, self.fraction_evaluate, self.min_evaluate_nodes
        )
        nodes = [node for node in sample if node not in self._courier.train_only]
        return self._courier.address(
            "evaluate", server_round, nodes, federation.result(), {**config}
        )

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Return the clients' combined metrics, or None if none was asked."""
        inbox = self._courier.collect("evaluate", server_round, replies)
        if not (inbox.sound or inbox.rejected):
            return None
        metrics, faults = combine_metrics(
            inbox.sound, self.weighted_by_key, self.evaluate_metrics_aggr_fn
        )
        for node, reason in faults.items():
            inbox.reject(node, reason)
        metrics |= inbox.report("aggregate_evaluate")
        return MetricRecord(metrics | {"download-bytes": self._courier.download_bytes})

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run up to round `num_rounds`, or until the aggregator has nothing left to ask.

        The arguments are those of Flower's `Strategy.start`. Each call is a new run, which
        resumes from the checkpoint if there is one.

        Raises:
            TimeoutError: If fewer than `min_available_nodes` connect in time.
        """
        logger.info("Starting %s strategy:", type(self).__name__)
        self.summary()
        self._begin_run(timeout)
        federation, result = self._federation, Result()
        arrays = initial_arrays or ArrayRecord()
        train_config = train_config or ConfigRecord()
        evaluate_config = evaluate_config or ConfigRecord()
        federation.begin_with(to_tensors(arrays))
        if played := federation.ledger.server_round:
            logger.info("Resuming after round %d", played)
            arrays = result.arrays = encode(federation.result())
            if played >= num_rounds or federation.stage is None:
                logger.warning(
                    "No client will train: the checkpoint in %s already holds round %d. "
                    "Use an empty folder to start afresh.",
                    self.checkpoint_dir,
                    played,
                )

        def evaluate_centrally(server_round: int) -> None:
            if evaluate_fn and (metrics := evaluate_fn(server_round, arrays)) is not None:
                result.evaluate_metrics_serverapp[server_round] = metrics

        def exchange(messages: list[Message]) -> Iterable[Message]:
            return grid.send_and_receive(messages, timeout=timeout) if messages else []

        evaluate_centrally(played)
        for current in range(played + 1, num_rounds + 1):
            if federation.stage is None:
                break
            logger.info("[ROUND %d/%d] %s", current, num_rounds, federation.stage)
            replies = exchange(self.configure_train(current, arrays, train_config, grid))
            fused, metrics = self.aggregate_train(current, replies)
            if fused is not None:
                arrays = result.arrays = fused
            _record(result.train_metrics_clientapp, current, metrics)
            replies = exchange(self.configure_evaluate(current, arrays, evaluate_config, grid))
            metrics = self.aggregate_evaluate(current, replies)
            _record(result.evaluate_metrics_clientapp, current, metrics)
            evaluate_centrally(current)

        federation.log_if_unfinished()
        if self.deliver and federation.has_result:
            last = federation.ledger.server_round
            self._gather(grid, last, at_least=0)
            counts = self._courier.deliver(grid, evaluate_config, timeout)
            result.train_metrics_clientapp.setdefault(last, MetricRecord()).update(counts)
        if isinstance(grid, SimulationGrid):
            grid.result = result
        return result

    def _begin_run(self, timeout: float) -> None:
        self._federation = Federation(self.aggregator, self.min_replies, self.checkpoint_dir)
        self._courier = Courier(self._federation, self.arrayrecord_key, self.configrecord_key)
        self._timeout = timeout

    def _gather(self, grid: Grid, server_round: int, at_least: int) -> None:
        # A simulation has all its nodes from the start.
        wait = 0 if isinstance(grid, SimulationGrid) else min(self.wait_timeout, self._timeout)
        self._federation.roster.gather(grid.get_node_ids, self.min_available_nodes, at_least, wait)
        if self.roll_call:
            self._courier.call_roll(grid, server_round, self._timeout)

    def _sample(
        self, kind: str, server_round: int, grid: Grid, fraction: float, at_least: int
    ) -> list[int]:
        if fraction == 0:
            return []
        self._gather(grid, server_round, at_least)
        roster = self._federation.roster
        nodes = roster.sample(fraction, at_least, f"{self.aggregator.seed} {kind} {server_round}")
        logger.info(
            "configure_%s: Sampled %d nodes (out of %d)", kind, len(nodes), len(roster.connected)
        )
        return nodes


def _record(
    history: dict[int, MetricRecord], server_round: int, metrics: MetricRecord | None
) -> None:
    if metrics is not None:
        logger.info("\t└──> Aggregated MetricRecord: %s", metrics)
        history[server_round] = metrics
