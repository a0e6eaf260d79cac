"""The client side: a ClientApp from a function or two, and tensors kept between messages."""

from collections.abc import Callable, Mapping
from traceback import extract_tb
from typing import Any

from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor

from torch_spahm._arrays import as_tensors
from torch_spahm._rounds.aggregator import MATCH, for_stage, is_match
from torch_spahm._rounds.client import ROUND, STAGE, UPLOAD_ROUND, Shared
from torch_spahm._rounds.masks.roster import DEAL, GREET, OPEN, Notes
from torch_spahm._rounds.noise import PRIVACY
from torch_spahm._rounds.policy import Policy
from torch_spahm._rounds.way_out import answer, assist, greet
from torch_spahm.errors import InputError, PolicyError
from torch_spahm.strategies import _wire as wire
from torch_spahm.strategies._replies import logger, printable

_LAST_UPLOADS = "spahm.last-uploads"
_MEMORY = "spahm.memory"
VAULT = "spahm.vault"
_RAISED = 2  # Flower's code for an exception in a ClientApp

Handler = Callable[[Message, Context], Message]
Mod = Callable[[Message, Context, Handler], Message]


def client_app(
    train: Callable[[Context, Shared], Any],
    evaluate: Callable[[Context, Shared], Mapping[str, Any]] | None = None,
    *,
    receive: Callable[[Context, Shared], None] | None = None,
    mods: list[Mod] | None = None,
    arrayrecord_key: str = "arrays",
    configrecord_key: str = "config",
) -> ClientApp:
    """Build a ClientApp for `SPAHMStrategy`.

    The node names itself by ``client-id`` in its node config, or else by ``partition-id``. That
    config also sets the `Policy` of a client that has none. The text of an exception goes to the
    node's own log, and never to the server.

    Args:
        train: Returns this client's atoms (L_j, D), a mapping of arrays, or a `Client`; or a pair
            of one of those and a mapping of metrics.
        evaluate: Returns metrics of the fused result, weighted by their ``"num-examples"``.
        receive: Called with each result that arrives, before `evaluate`. Every connected node
            gets the run's last result, sampled or not.
        mods: Flower mods for the whole app.
        arrayrecord_key: As given to the strategy.
        configrecord_key: As given to the strategy.
    """
    app = ClientApp(mods=[answer_the_request, _keep_errors_here, *(mods or [])])

    def read(message: Message, context: Context) -> Shared:
        tensors = as_tensors(message.content.array_records[arrayrecord_key])
        config = message.content.config_records[configrecord_key]
        for stage, last in context.state.config_records.get(_LAST_UPLOADS, {}).items():
            if last != config.get(for_stage(UPLOAD_ROUND, stage)):
                # It numbers the rows of an earlier upload.
                tensors.pop(for_stage("assignment", stage), None)
        policy = Policy._of_node(context.node_config)
        return Shared(tensors, config, load_tensors(context, _MEMORY), policy)

    def reply_to(
        message: Message, context: Context, notes: Notes | None = None, **records: Any
    ) -> Message:
        name = context.node_config.get(wire.CLIENT_ID, context.node_config.get("partition-id"))
        if config := {**(notes or {}), **({} if name is None else {wire.CLIENT_ID: str(name)})}:
            records[configrecord_key] = ConfigRecord(config)
        return Message(RecordDict(records), reply_to=message)

    @app.train()
    def on_train(message: Message, context: Context) -> Message:
        shared = read(message, context)
        stage = shared.config.get(STAGE, MATCH)
        local, metrics = _split_metrics(train(context, shared))
        arrays, notes = answer(local, stage, shared, _vault(context))
        records = {
            "metrics": _as_record({} if _has_budget(context, shared) else metrics),
            arrayrecord_key: wire.encode(arrays),
        }
        reply = reply_to(message, context, notes, **records)
        if is_match(stage):
            last = context.state.config_records.get(_LAST_UPLOADS, ConfigRecord())
            context.state[_LAST_UPLOADS] = ConfigRecord({**last, stage: shared.config[ROUND]})
        save_tensors(context, _MEMORY, shared.memory)
        return reply

    @app.evaluate()
    def on_evaluate(message: Message, context: Context) -> Message:
        shared, records = read(message, context), {}
        if receive is not None:
            receive(context, shared)
        if evaluate is not None and shared.config.get(STAGE) != wire.DELIVER:
            metrics = _as_record(evaluate(context, shared))
            records["metrics"] = MetricRecord() if _has_budget(context, shared) else metrics
        save_tensors(context, _MEMORY, shared.memory)
        return reply_to(message, context, **records)

    @app.query(wire.ROLL_CALL)
    def on_roll_call(message: Message, context: Context) -> Message:
        return reply_to(message, context)

    @app.query(GREET)
    def on_greet(message: Message, context: Context) -> Message:
        shared = read(message, context)
        local, _ = _split_metrics(train(context, shared))
        save_tensors(context, _MEMORY, shared.memory)
        return reply_to(message, context, greet(local, shared, _vault(context)))

    def on_roster(message: Message, context: Context) -> Message:
        query = message.metadata.message_type.removeprefix("query.")
        notes = message.content.config_records[configrecord_key]
        return reply_to(message, context, assist(query, notes, _vault(context)))

    app.query(DEAL)(on_roster)
    app.query(OPEN)(on_roster)
    return app


def _vault(context: Context) -> ConfigRecord:
    if VAULT not in context.state:
        context.state[VAULT] = ConfigRecord({"is_deployed": True})
    return context.state.config_records[VAULT]


def _has_budget(context: Context, shared: Shared) -> bool:
    """Whether the site is under differential privacy, and so reports no metric."""
    is_known = shared.policy.epsilon is not None or "has_budget" in _vault(context)
    return is_known or PRIVACY in shared  # its `train` may have failed before it showed a policy


def _keep_errors_here(message: Message, context: Context, call_next: Handler) -> Message:
    """A mod that logs an exception at the site, since its text may quote a row."""
    try:
        return call_next(message, context)
    except Exception as error:
        frame, kind = extract_tb(error.__traceback__)[-1], type(error).__name__
        cause = f"{kind}: {error} ({frame.filename}, line {frame.lineno})"
        name = context.node_config.get(wire.CLIENT_ID, context.node_config.get("partition-id"))
        logger.error("At the site %s: %s", name, printable(cause), extra={"site_error": error})
        reason = f"{kind}; the site's own log has the cause"
        if isinstance(error, PolicyError):
            reason = f"refused by the rule {error.rule!r} of the site's policy"
        return Message(Error(_RAISED, reason), reply_to=message)


def answer_the_request(message: Message, context: Context, call_next: Handler) -> Message:
    """A mod that readdresses a reply to the request, as nobody would else receive it.

    Flower's `LocalDpMod` addresses its errors to the reply that it refuses.
    """
    reply = call_next(message, context)
    if reply.metadata.reply_to_message_id == message.metadata.message_id:
        return reply
    if reply.has_error():
        return Message(reply.error, reply_to=message)
    return Message(reply.content, reply_to=message)


def save_tensors(context: Context, name: str, tensors: Mapping[str, Tensor]) -> None:
    """Keep tensors, such as a model's `state_dict()`, on this node for the rest of the run."""
    context.state[name] = wire.encode(tensors)


def load_tensors(context: Context, name: str) -> dict[str, Tensor] | None:
    """Return CPU copies of what `save_tensors` kept under `name`, or None if it kept nothing."""
    record = context.state.array_records.get(name)
    return None if record is None else as_tensors(record)


def _split_metrics(returned: Any) -> tuple[Any, Mapping[str, Any]]:
    if isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping):
        return returned
    return returned, {}


def _as_record(metrics: Mapping[str, Any]) -> MetricRecord:
    """Convert the tensors, NumPy numbers and bools that `MetricRecord` refuses."""
    if not isinstance(metrics, Mapping):
        raise InputError(f"Expected a dict of metrics such as {{'loss': 0.1}}, got {metrics!r}.")
    plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in metrics.items()}
    record = MetricRecord()
    for name, value in plain.items():
        try:
            record[name] = int(value) if isinstance(value, bool) else value
        except TypeError as error:
            raise InputError(
                f"Expected a number or a list of numbers as the metric {name!r}, "
                f"got {type(value).__name__}."
            ) from error
    return record
