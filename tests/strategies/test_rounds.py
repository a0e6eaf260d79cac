"""Many rounds, with clients that come and go."""

import random

import numpy as np
import pytest

from tests.strategies.federations import (
    FAMILY,
    HELD,
    TRUTH,
    Network,
    arrays_of,
    assert_same_arrays,
    content,
    local_atoms,
    plain_app,
    run,
)
from torch_spahm import fuse
from torch_spahm.aggregation import Aggregate, Aggregator
from torch_spahm.strategies import SPAHMStrategy, client_app

NODES = [10, 11, 12, 13, 14, 15]


def play(strategy, network, offline_by_round):
    """Run a round for each set of offline nodes. Return the result and each round's arrays."""
    history = []

    def between_rounds(server_round, arrays):
        history.append({name: array.numpy() for name, array in arrays.items()})
        network.offline = set([*offline_by_round, []][server_round])

    result = run(strategy, network, len(offline_by_round), evaluate_fn=between_rounds)
    return result, history[1:]


def true_rows(atoms):
    distances = np.linalg.norm(atoms[:, None] - TRUTH, axis=2)
    assert distances.min(1).max() < 0.5
    return distances.argmin(1).tolist()


def test_each_client_counts_once_with_its_latest_upload():
    seen = {}
    network = Network(plain_app(seen=seen), NODES)
    result, _ = play(SPAHMStrategy(), network, [[10], [15], [15, 14]])
    latest = [3, 3, 3, 3, 2, 1]
    expected = fuse([local_atoms(client, latest[client]) for client in range(6)]).atoms.numpy()
    fused = arrays_of(result)["atoms"]
    np.testing.assert_allclose(sorted(fused.tolist()), sorted(expected.tolist()))
    for client in range(6):
        assert seen[client][-1]["upload-round"] == latest[client]
        assert true_rows(fused[seen[client][-1]["assignment"]]) == HELD[client]
    assert "assignment" not in seen[0][0]
    assert "atoms" in seen[0][0]


class WithMoreState(Aggregator):
    def aggregate(self, stage, state, replies):
        matched = super().aggregate(stage, state, replies)
        return Aggregate(
            {**matched.state, "twice": 2 * matched.state["atoms"]}, matched.assignments
        )


@pytest.mark.parametrize("kind", [Aggregator, WithMoreState])
@pytest.mark.parametrize("offline", [[], [10, 11]], ids=["all upload anew", "some are absent"])
def test_atoms_keep_their_identity_as_others_come_and_go(kind, offline):
    held = {
        1: HELD,
        2: [[0, 1, 2], [2, 0], [6, 3, 1], [6, 4, 3], [4, 6, 3], [4, 6, 5]],  # 6 is new, and popular
        3: [[0, 1, 2], [2, 0], [6, 3, 1], [6, 4, 3], [4, 6, 3], [4]],  # 5 is gone
        4: [[0, 1, 2], [2, 0], [6, 3, 1], [6, 4, 3], [4, 6, 3], [5]],  # and back, as a new atom
    }
    app = plain_app(lambda j, r: content(local_atoms(j, r, held[r][j])))
    strategy = SPAHMStrategy(aggregator=kind(family=FAMILY))
    _, history = play(strategy, Network(app, NODES), [[], offline, offline, offline])
    ids = [dict(zip(true_rows(h["atoms"]), h["atom_ids"].tolist(), strict=True)) for h in history]
    assert ids[1] == {**ids[0], 6: 6}
    assert ids[2] == {row: identity for row, identity in ids[1].items() if row != 5}
    assert ids[3] == {**ids[2], 5: 7}
    for arrays in history:
        if kind is Aggregator:
            assert arrays["atom_ids"].tolist() == sorted(arrays["atom_ids"])
        else:
            np.testing.assert_array_equal(arrays["twice"], 2 * arrays["atoms"])


@pytest.mark.parametrize("options", [{}, {"fraction_train": 0.5, "roll_call": True}])
def test_the_result_depends_on_neither_node_ids_nor_reply_order(options):
    def train(context, shared):
        return local_atoms(context.node_config["partition-id"], shared.config["server-round"])

    results = []
    for draw in map(random.Random, range(3)):
        nodes = [draw.getrandbits(64) for _ in range(6)]
        network = Network(client_app(train), nodes, lambda r, draw=draw: draw.sample(r, len(r)))
        results.append(run(SPAHMStrategy(**options), network, 3))
    assert_same_arrays(results[1], results[0])
    assert_same_arrays(results[2], results[0])


def test_a_client_that_returns_under_a_new_node_id_replaces_its_upload():
    app = plain_app(lambda index, r: content(local_atoms(index % 3, r), f"site {index % 3}"))
    result, _ = play(SPAHMStrategy(), Network(app, NODES[:4]), [[13], [10]])
    assert_same_arrays(result, run(SPAHMStrategy(), Network(app, NODES[:3]), 2))


def test_nodes_that_share_a_client_id_are_told_so(caplog):
    app = plain_app(lambda client, _: content(local_atoms(client), max(client, 1)))
    metrics = run(SPAHMStrategy(), Network(app, NODES)).train_metrics_clientapp[1]
    assert (metrics["num-accepted"], metrics["num-rejected"]) == (4, 2)
    assert "give each node its own" in caplog.text
