"""Made-up clients, and an unreliable network to put between them and a strategy."""

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from rich.progress import Progress

from torch_spahm import Gaussian
from torch_spahm.aggregation import MATCH, Aggregate, Aggregator
from torch_spahm.errors import InputError
from torch_spahm.strategies._simulation.embedded import EmbeddedEngine
from torch_spahm.strategies._simulation.grid import SimulationGrid
from torch_spahm.strategies._simulation.internals import server_identity

TRUTH = np.array([[0.0, 0], [10, 0], [0, 10], [10, 10], [20, 5], [-10, 5], [5, 20]])
HELD = [[0, 1, 2], [2, 0], [3, 1, 0, 2], [1, 3, 4], [4, 0, 3], [5, 1]]
FAMILY = Gaussian(mean=5.0, prior_variance=100.0, noise_variance=0.02)


def local_atoms(client, server_round=1, held=None):
    rows = TRUTH[HELD[client] if held is None else held]
    return rows + np.random.default_rng([client, server_round]).normal(0, 0.1, rows.shape)


def content(atoms, client_id=None):
    records = {"arrays": ArrayRecord({"atoms": Array(np.asarray(atoms))})}
    if client_id is not None:
        records["config"] = ConfigRecord({"client-id": client_id})
    return RecordDict(records)


def plain_app(train=None, seen=None, evaluates=True):
    """A ClientApp written with Flower alone. `train(client, round)` gives its reply's content."""
    train = train or (lambda client, server_round: content(local_atoms(client, server_round)))
    app = ClientApp()

    def note(message, context):
        client, config = context.node_config["partition-id"], message.content["config"]
        if seen is not None:
            arrays = {name: array.numpy() for name, array in message.content["arrays"].items()}
            kind = message.metadata.message_type
            seen.setdefault(client, []).append({**arrays, **config, "kind": kind})
        return client, config["server-round"]

    @app.train()
    def on_train(message, context):
        return Message(train(*note(message, context)), reply_to=message)

    def on_evaluate(message, context):
        note(message, context)
        return Message(RecordDict(), reply_to=message)

    if evaluates:
        app.evaluate()(on_evaluate)
    return app


class Network:
    """A grid whose nodes may be offline, and whose train replies pass through `tamper`."""

    def __init__(self, app, node_ids, tamper=None):
        self._grid = SimulationGrid(EmbeddedEngine(app, list(node_ids), {}), Progress())
        self.tamper = tamper or (lambda replies: replies)
        self.offline = set()

    def get_node_ids(self):
        return [node for node in self._grid.get_node_ids() if node not in self.offline]

    def send_and_receive(self, messages, *, timeout=None):
        assert isinstance(messages, list)  # a deployment cannot send a generator
        replies = self._grid.send_and_receive(messages)
        replies.sort(key=lambda reply: self._grid.get_node_ids().index(reply.metadata.src_node_id))
        is_train = messages and messages[0].metadata.message_type == "train"
        return self.tamper(replies) if is_train else replies


def run(strategy, network, num_rounds=1, **options):
    with server_identity():
        return strategy.start(network, ArrayRecord(), num_rounds=num_rounds, **options)


def arrays_of(result):
    return {name: array.numpy() for name, array in result.arrays.items()}


def assert_same_arrays(result, expected):
    got, wanted = arrays_of(result), arrays_of(expected)
    assert "atoms" in wanted
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_array_equal(got[name], wanted[name])


class CentringAggregator(Aggregator):
    """A kind of model with two stages: agree on a centre, then match centred atoms, once."""

    def next_stage(self, state):
        return "centre" if "centre" not in state else None if "atoms" in state else MATCH

    def check(self, stage, state, reply):
        if stage == "centre" and reply["count"] <= 0:
            raise InputError("expected a positive count")

    def aggregate(self, stage, state, replies):
        if stage == "centre":
            count = sum(reply["count"] for reply in replies)
            return Aggregate({"centre": sum(r["sum"] for r in replies) / count, "_count": count})
        matched = super().aggregate(stage, state, replies)
        return Aggregate({**state, **matched.state}, matched.assignments)


class CentringClient:
    def __init__(self, atoms):
        self.atoms = atoms

    def reply(self, stage, shared):
        if stage == "centre":
            return {"sum": self.atoms.sum(0), "count": len(self.atoms)}
        return {"atoms": self.atoms - shared["centre"].numpy()}
