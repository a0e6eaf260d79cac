"""The client side: a ClientApp from a function or two, and tensors kept between messages."""

from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from torch import Tensor

from torch_spahm.aggregation import MATCH
from torch_spahm.errors import InputError
from torch_spahm.strategies import _wire as wire

_LAST_UPLOAD = "spahm.last-upload"


class Shared(dict[str, Tensor]):
    """The tensors that the server sent, by name, with the message's config as `config`.

    After a match these include ``"atoms"`` (L, D), ``"atom_ids"`` (L,) and, if the server used
    this client's latest upload, ``"assignment"`` (L_j,).
    """

    def __init__(self, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
        super().__init__(tensors)
        self.config = dict(config)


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
        train: Returns this client's atoms (L_j, D), a mapping of arrays, or an object with
            ``reply(stage, shared)``; or a pair of one of those and a mapping of metrics.
        evaluate: Returns metrics of the fused result, weighted by their ``"num-examples"``.
        receive: Called with each result that arrives, before `evaluate`. Every connected node
            gets the run's last result, sampled or not.
        mods: Flower mods for the whole app.
        arrayrecord_key: As given to the strategy.
        configrecord_key: As given to the strategy.
    """
    app = ClientApp(mods=mods)

    def read(message: Message, context: Context) -> Shared:
        tensors = wire.to_tensors(message.content.array_records[arrayrecord_key])
        config = message.content.config_records[configrecord_key]
        last = context.state.config_records.get(_LAST_UPLOAD)
        if last is not None and last["round"] != config.get(wire.UPLOAD_ROUND):
            tensors.pop("assignment", None)  # it numbers the rows of an earlier upload
        return Shared(tensors, config)

    def answer(message: Message, context: Context, **records: Any) -> Message:
        name = context.node_config.get(wire.CLIENT_ID, context.node_config.get("partition-id"))
        if name is not None:
            records[configrecord_key] = ConfigRecord({wire.CLIENT_ID: str(name)})
        return Message(RecordDict(records), reply_to=message)

    @app.train()
    def on_train(message: Message, context: Context) -> Message:
        shared = read(message, context)
        stage = shared.config.get(wire.STAGE, MATCH)
        local, metrics = _split_metrics(train(context, shared))
        arrays = wire.encode(_as_reply(local, stage, shared))
        if stage == MATCH:
            context.state[_LAST_UPLOAD] = ConfigRecord({"round": shared.config[wire.ROUND]})
        return answer(message, context, metrics=_as_record(metrics), **{arrayrecord_key: arrays})

    @app.evaluate()
    def on_evaluate(message: Message, context: Context) -> Message:
        shared = read(message, context)
        if receive is not None:
            receive(context, shared)
        if evaluate is None or shared.config.get(wire.STAGE) == wire.DELIVER:
            return answer(message, context)
        return answer(message, context, metrics=_as_record(evaluate(context, shared)))

    @app.query(wire.ROLL_CALL)
    def on_roll_call(message: Message, context: Context) -> Message:
        return answer(message, context)

    return app


def save_tensors(context: Context, name: str, tensors: Mapping[str, Tensor]) -> None:
    """Keep tensors, such as a model's `state_dict()`, on this node for the rest of the run."""
    context.state[name] = wire.encode(tensors)


def load_tensors(context: Context, name: str) -> dict[str, Tensor] | None:
    """Return CPU copies of what `save_tensors` kept under `name`, or None if it kept nothing."""
    record = context.state.array_records.get(name)
    return None if record is None else wire.to_tensors(record)


def _split_metrics(returned: Any) -> tuple[Any, Mapping[str, Any]]:
    if isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping):
        return returned
    return returned, {}


def _as_reply(local: Any, stage: str, shared: Shared) -> Mapping[str, Any]:
    if hasattr(local, "reply"):
        return local.reply(stage, shared)
    if isinstance(local, Mapping):
        return local
    if stage != MATCH:
        raise InputError(
            f"Expected train to return a reply for stage {stage!r}, got {type(local).__name__}. "
            "Return the client object that goes with the server's aggregator."
        )
    if local is None:
        raise InputError("Expected train to return this client's atoms, got None.")
    return {"atoms": local}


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
