"""A faulty client is left out, and the rest fuse exactly as if it had been absent."""

import copy
import io

import numpy as np
import pytest
import torch
from flwr.app import (
    Array,
    ArrayRecord,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)

from tests.strategies.federations import (
    CentringAggregator,
    CentringClient,
    Network,
    assert_same_arrays,
    content,
    local_atoms,
    plain_app,
    run,
)
from torch_spahm import InputError
from torch_spahm.aggregation import Aggregator
from torch_spahm.families import DirichletMultinomial, GammaPoisson
from torch_spahm.strategies import Limits, SPAHMStrategy, client_app

SOUND, BAD = [11, 12, 13, 14], 2**64 - 5
LIMITS = Limits(max_bytes=10_000, max_atoms=100, max_arrays=4)
GOOD = np.array([[50.0, 50], [0, 0]])


def raw(data, shape=(2, 2)):
    array = Array("float64", shape, "numpy.ndarray", data)
    return RecordDict({"arrays": ArrayRecord({"atoms": array})})


def header(shape, descr="<f8"):
    stream = io.BytesIO()
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, fields)
    return stream.getvalue()


def npz():
    stream = io.BytesIO()
    np.savez(stream, atoms=GOOD)
    return stream.getvalue()


def with_extras(**extras):
    reply = content(GOOD)
    reply["arrays"].update({name: Array(np.asarray(value)) for name, value in extras.items()})
    return reply


BAD_CONTENT = {
    "no records": (RecordDict(), "expected an ArrayRecord"),
    "another kind of record": (RecordDict({"arrays": MetricRecord()}), "expected an ArrayRecord"),
    "no atoms array": (RecordDict({"arrays": ArrayRecord()}), "expected an array 'atoms'"),
    "NaN": (content([[np.nan, 0.0]]), "finite"),
    "infinity": (content([[np.inf, 0.0]]), "finite"),
    "NaN beside the atoms": (with_extras(weights=[np.nan]), "finite"),
    "overflowing": (content([[1e300, 0.0]]), "max_value"),
    "diverged": (content(GOOD * 1e12), "max_ratio"),
    "too wide": (content(np.ones((3, 5))), "width 2"),
    "no columns": (content(np.ones((3, 0))), "shape (L, D)"),
    "a vector": (content(np.ones(2)), "shape (L, D)"),
    "a scalar": (content(1.0), "shape (L, D)"),
    "a cube": (content(np.ones((2, 2, 2))), "shape (L, D)"),
    "text": (content([["a", "b"]]), "dtype"),
    "complex": (content([[1j, 0]]), "dtype"),
    "objects": (raw(header((2, 2), "|O") + bytes(32)), "dtype"),
    "npz": (raw(npz()), "unreadable header"),
    "no bytes": (raw(b""), "unreadable header"),
    "truncated header": (raw(Array(GOOD).data[:40]), "unreadable header"),
    "truncated body": (raw(Array(GOOD).data[:-8]), "expected 32 bytes"),
    "trailing bytes": (raw(Array(GOOD).data + bytes(8)), "expected 32 bytes"),
    "a false header": (raw(header((10**12, 2)) + bytes(32)), "max_bytes"),
    "endless empty rows": (raw(header((10**12, 0))), "max_bytes"),
    "negative sides": (raw(header((-2, -2)) + bytes(32)), "impossible shape"),
    "a false declared shape": (raw(Array(GOOD).data, shape=(9, 2)), "claims shape"),
    "too many bytes": (with_extras(padding=np.zeros(2000)), "max_bytes"),
    "too many atoms": (content(np.ones((101, 2))), "max_atoms"),
    "too many arrays": (with_extras(a=1, b=1, c=1, d=1), "max_arrays"),
    "a list as client id": (content(GOOD, client_id=[1, 2]), "client-id"),
}


def federation(bad_reply, first, tamper=None):
    """The sound nodes, with the bad one answering before or after them."""
    nodes = [BAD, *SOUND] if first else [*SOUND, BAD]

    def train(index, server_round):
        if nodes[index] == BAD:
            return bad_reply(server_round)
        return content(local_atoms(SOUND.index(nodes[index]), server_round))

    return Network(plain_app(train), nodes, tamper)


def assert_left_out(network, reason, caplog, **options):
    result = run(SPAHMStrategy(limits=LIMITS, **options), network, 2)
    assert_same_arrays(result, run(SPAHMStrategy(**options), Network(plain_app(), SOUND), 2))
    assert [m["num-rejected"] for m in result.train_metrics_clientapp.values()] == [1, 1]
    assert any(f"left out node {BAD}" in line and reason in line for line in caplog.messages)
    return result


def from_bad(reply):
    return reply.metadata.src_node_id == BAD


@pytest.fixture(params=[True, False], ids=["first", "last"])
def first(request):
    return request.param


@pytest.mark.parametrize("fault", BAD_CONTENT)
def test_bad_content(fault, first, caplog):
    reply, reason = BAD_CONTENT[fault]
    assert_left_out(federation(lambda _: reply, first), reason, caplog)


def test_an_exception_whose_text_stays_on_one_short_line(first, caplog):
    def fail(_):
        raise RuntimeError("out of memory\n\x1b[2J" + "x" * 10**5)

    assert_left_out(federation(fail, first), "out of memory", caplog)
    warnings = [line for line in caplog.messages if "left out" in line]
    assert all(line.isprintable() and len(line) < 800 for line in warnings)


def test_a_timeout(first, caplog):
    network = federation(lambda _: content(GOOD), first)
    network.tamper = lambda replies: [reply for reply in replies if not from_bad(reply)]
    assert_left_out(network, "no reply in time", caplog)


@pytest.mark.parametrize("echo", [{}, {"_message_type": "system", "_group_id": ""}])
def test_a_vanished_node_for_which_the_superlink_answers(echo, first, caplog):
    def superlink_error(reply):
        reply.metadata.__dict__.update(_src_node_id=1, **echo)
        return Message(error=Error(5, "node unavailable"), metadata=reply.metadata)

    network = federation(lambda _: content(GOOD), first)
    network.tamper = lambda replies: [superlink_error(r) if from_bad(r) else r for r in replies]
    assert_left_out(network, "node unavailable", caplog)


def test_a_reply_that_arrives_a_round_late(first, caplog):
    held_back = []

    def delay(replies):
        late = held_back[:]
        held_back[:] = filter(from_bad, replies)
        return late + [reply for reply in replies if not from_bad(reply)]

    result = assert_left_out(federation(lambda _: content(GOOD), first, delay), "no reply", caplog)
    assert result.train_metrics_clientapp[2]["num-discarded"] == 1
    assert "stale" in caplog.text


def test_repeated_replies_that_differ(first, caplog):
    def repeat(replies):
        metadata = next(filter(from_bad, replies)).metadata
        return [*replies, Message(content=content(GOOD + 1), metadata=metadata)]

    assert_left_out(federation(lambda _: content(GOOD), first, repeat), "differ", caplog)


def test_a_reply_delivered_twice_counts_once():
    network = Network(plain_app(), SOUND, lambda replies: [*replies, copy.deepcopy(replies[0])])
    result = run(SPAHMStrategy(), network)
    assert_same_arrays(result, run(SPAHMStrategy(), Network(plain_app(), SOUND)))
    assert result.train_metrics_clientapp[1]["num-discarded"] == 1


class Factorising(Aggregator):
    """Needs a positive definite covariance, but finds that out only while it aggregates."""

    def aggregate(self, stage, state, replies):
        for reply in replies:
            torch.linalg.cholesky(reply.get("covariance", torch.eye(2)))
        return super().aggregate(stage, state, replies)


def test_a_fault_that_gets_past_the_checks(first, caplog):
    network = federation(lambda _: with_extras(covariance=-np.eye(2)), first)
    assert_left_out(network, "positive-definite", caplog, aggregator=Factorising())


@pytest.mark.parametrize(
    "reply",
    [{"sum": [1.0], "count": 1}, {"sum": [1.0, 1.0], "count": -1}, {"sum": [1.0, 1.0]}],
    ids=["would broadcast", "fails the check", "trips the check"],
)
def test_a_bad_reply_in_another_stage(reply, first):
    def train(context, shared):
        if context.node_id == BAD:
            return reply
        return CentringClient(local_atoms(SOUND.index(context.node_id)))

    strategy, app = SPAHMStrategy(aggregator=CentringAggregator()), client_app(train)
    result = run(strategy, Network(app, [BAD, *SOUND] if first else [*SOUND, BAD]), 2)
    assert_same_arrays(result, run(strategy, Network(app, SOUND), 2))
    assert result.train_metrics_clientapp[1]["num-rejected"] == 1


COUNTS = np.array([[40.0, 2, 8], [3, 30, 17]])
SHARES = COUNTS / 50


@pytest.mark.parametrize(
    ("family", "sound", "bad", "reason"),
    [
        (GammaPoisson(shape=1, rate=0.1), COUNTS, -COUNTS, "whole numbers"),
        (DirichletMultinomial(concentration=1), COUNTS, SHARES, "as other atoms"),
        (DirichletMultinomial(concentration=1), SHARES, COUNTS, "as other atoms"),
    ],
    ids=["negative counts", "shares among counts", "counts among shares"],
)
def test_atoms_outside_the_familys_support(family, sound, bad, reason, caplog):
    app = plain_app(lambda index, _: content(np.roll(sound, index, 1) if index < 4 else bad))
    result = run(SPAHMStrategy(family=family), Network(app, [*SOUND, BAD]), 2)
    assert_same_arrays(result, run(SPAHMStrategy(family=family), Network(app, SOUND), 2))
    assert [m["num-rejected"] for m in result.train_metrics_clientapp.values()] == [1, 1]
    assert sum(f"node {BAD}: row 0" in line and reason in line for line in caplog.messages) == 2


def test_remembered_uploads_show_that_most_of_a_round_has_diverged():
    def train(client, server_round):
        return content(local_atoms(client) * (1e12 if client and server_round > 1 else 1))

    result = run(SPAHMStrategy(min_replies=1), Network(plain_app(train), SOUND), 2)
    assert_same_arrays(result, run(SPAHMStrategy(), Network(plain_app(), SOUND)))
    assert result.train_metrics_clientapp[2]["num-rejected"] == 3


@pytest.mark.parametrize(
    ("scales", "limits"),
    [
        ([1, 1e3, 1e6, 1e9], Limits()),
        ([1e-12, 1, 1, 1], Limits()),
        ([0, 0, 0, 1], Limits()),
        ([1, 1, 1, 1e12], Limits(max_ratio=float("inf"))),
    ],
)
def test_atoms_of_unequal_size_are_no_fault_in_themselves(scales, limits):
    app = plain_app(lambda client, _: content(local_atoms(client) * scales[client]))
    result = run(SPAHMStrategy(limits=limits), Network(app, SOUND))
    assert result.train_metrics_clientapp[1]["num-accepted"] == 4


def test_a_fault_of_the_servers_own_is_logged_with_its_traceback(caplog):
    class Broken(Aggregator):
        def aggregate(self, stage, state, replies):
            return 1 / 0

    with pytest.raises(InputError, match=r"no result.*ZeroDivisionError"):
        run(SPAHMStrategy(aggregator=Broken()), Network(plain_app(), SOUND))
    assert any(
        record.exc_info and record.exc_info[0] is ZeroDivisionError for record in caplog.records
    )


@pytest.mark.parametrize("later", [content([[np.nan, 0]]), content(np.ones((2, 3)))])
def test_too_few_sound_replies_keep_the_previous_result(later, caplog):
    def train(client, server_round):
        return later if client and server_round > 1 else content(local_atoms(client, server_round))

    result = run(SPAHMStrategy(), Network(plain_app(train), SOUND), 2)
    assert_same_arrays(result, run(SPAHMStrategy(), Network(plain_app(), SOUND), 1))
    assert [m["aggregated"] for m in result.train_metrics_clientapp.values()] == [1, 0]
    assert "keeping the previous result (1 sound replies, min_replies=2)" in caplog.text


def test_an_even_split_of_widths_is_not_settled_by_order():
    app = plain_app(lambda client, _: content(np.ones((1, 2 + client % 2))))
    with pytest.raises(InputError, match=r"no result.*evenly split"):
        run(SPAHMStrategy(), Network(app, SOUND))


def test_a_client_id_stays_with_the_node_that_has_it(caplog):
    def train(client, server_round):
        if client == 4:
            return content(GOOD, "0") if server_round == 2 else RecordDict()
        return content(local_atoms(client, server_round), str(client))

    assert_left_out(Network(plain_app(train), [*SOUND, BAD]), "client-id '0'", caplog)


@pytest.mark.parametrize(
    ("report", "rejected"),
    [
        ({"loss": float("nan"), "num-examples": 1}, 1),
        ({"loss": 9.0, "num-examples": -4}, 1),
        ({"loss": 9.0, "num-examples": [1]}, 1),
        ({"loss": 9.0}, 1),
        (None, 1),
        ({"loss": 9.0, "num-examples": 0}, 0),
        ({"loss": [9.0, 9.0], "extra": 1, "num-examples": 1}, 0),
    ],
)
def test_odd_metrics_spoil_neither_the_mean_nor_the_atoms(report, rejected):
    def measure(context, _):
        if context.node_id == BAD:
            return report or {}
        return {"loss": context.node_id - 10.0, "num-examples": 5}

    def train(context, shared):
        return local_atoms(context.node_config["partition-id"]), measure(context, shared)

    result = run(SPAHMStrategy(), Network(client_app(train, measure), [BAD, *SOUND]))
    assert_same_arrays(result, run(SPAHMStrategy(), Network(plain_app(), [BAD, *SOUND])))
    assert result.train_metrics_clientapp[1]["loss"] == 2.5
    assert result.evaluate_metrics_clientapp[1]["loss"] == 2.5
    assert result.evaluate_metrics_clientapp[1]["num-rejected"] == rejected


def test_a_failing_metrics_function_does_not_end_the_run(caplog):
    app = client_app(lambda *_: (GOOD, {"loss": 1.0}))
    strategy = SPAHMStrategy(train_metrics_aggr_fn=lambda replies, key: replies[0]["absent"])
    assert run(strategy, Network(app, SOUND)).train_metrics_clientapp[1]["loss"] == 1
    assert "metrics function failed" in caplog.text


def test_late_nodes_are_waited_for_and_then_all_sampled():
    network = Network(plain_app(), SOUND)
    arrivals = iter([[], SOUND[:2]])
    network.get_node_ids = lambda: next(arrivals, SOUND)
    result = run(SPAHMStrategy(min_available_nodes=4), network)
    assert result.train_metrics_clientapp[1]["num-accepted"] == 4


@pytest.mark.parametrize(("wait_timeout", "timeout"), [(0.01, 3600), (300, 0.01)])
def test_waiting_for_nodes_has_a_time_limit(wait_timeout, timeout):
    strategy = SPAHMStrategy(min_available_nodes=5, wait_timeout=wait_timeout)
    with pytest.raises(TimeoutError, match=r"Expected 5 nodes, got 4 within 0\.01 s"):
        run(strategy, Network(plain_app(), SOUND), timeout=timeout)


def test_nodes_that_leave_later_do_not_end_the_run(caplog):
    network = Network(plain_app(), SOUND)
    network.tamper = lambda replies: network.offline.add(SOUND[0]) or replies
    strategy = SPAHMStrategy(min_available_nodes=4, min_train_nodes=4, wait_timeout=0.01)
    result = run(strategy, network, 2)
    assert result.train_metrics_clientapp[2]["num-accepted"] == 3
    assert "Going on without the rest" in caplog.text
