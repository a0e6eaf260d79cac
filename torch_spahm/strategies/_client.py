"""The client side: a ClientApp from a function or two, and tensors kept between messages."""

from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor

from torch_spahm._arrays import as_tensors
from torch_spahm._rounds.aggregator import MATCH, for_stage, is_match
from torch_spahm._rounds.client import ROUND, STAGE, UPLOAD_ROUND, Shared
from torch_spahm._rounds.site import answer
from torch_spahm.errors import InputError
from torch_spahm.strategies import _wire as wire

_LAST_UPLOADS = "spahm.last-uploads"
_MEMORY = "spahm.memory"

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

    The node names itself by ``client-id`` in its node config, or else by ``partition-id``.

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
    app = ClientApp(mods=[answer_the_request, *(mods or [])])

    def read(message: Message, context: Context) -> Shared:
        tensors = as_tensors(message.content.array_records[arrayrecord_key])
        config = message.content.config_records[configrecord_key]
        for stage, last in context.state.config_records.get(_LAST_UPLOADS, {}).items():
            if last != config.get(for_stage(UPLOAD_ROUND, stage)):
                # It numbers the rows of an earlier upload.
                tensors.pop(for_stage("assignment", stage), None)
        return Shared(tensors, config, load_tensors(context, _MEMORY))

    def reply_to(message: Message, context: Context, **records: Any) -> Message:
        name = context.node_config.get(wire.CLIENT_ID, context.node_config.get("partition-id"))
        if name is not None:
            records[configrecord_key] = ConfigRecord({wire.CLIENT_ID: str(name)})
        return Message(RecordDict(records), reply_to=message)

    @app.train()
    def on_train(message: Message, context: Context) -> Message:
        shared = read(message, context)
        stage = shared.config.get(STAGE, MATCH)
        local, metrics = _split_metrics(train(context, shared))
        arrays = wire.encode(answer(local, stage, shared))
        reply = reply_to(message, context, metrics=_as_record(metrics), **{arrayrecord_key: arrays})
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
            records["metrics"] = _as_record(evaluate(context, shared))
        save_tensors(context, _MEMORY, shared.memory)
        return reply_to(message, context, **records)

    @app.query(wire.ROLL_CALL)
    def on_roll_call(message: Message, context: Context) -> Message:
        return reply_to(message, context)

    return app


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
