import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.strategies.federations import (
    FAMILY,
    CentringAggregator,
    CentringClient,
    Network,
    arrays_of,
    assert_same_arrays,
    local_atoms,
    plain_app,
    run,
)
from torch_spahm import Aggregator, BetaBernoulli, Gaussian
from torch_spahm._rounds import checkpoints
from torch_spahm._storage import write_tensors
from torch_spahm.errors import FormatError
from torch_spahm.strategies import SPAHMStrategy, client_app

FILE = "checkpoint.safetensors"
VERSION_1 = Path(__file__).with_name("checkpoint-v1.safetensors")
OLD_NODES, NEW_NODES = range(10, 16), range(2**64 - 1, 2**64 - 7, -1)


def pulled_towards_the_fusion(context, shared):
    atoms = local_atoms(context.node_config["partition-id"], shared.config["server-round"])
    if "assignment" in shared:
        return (atoms + shared["atoms"][shared["assignment"]].numpy()) / 2
    return atoms


def centring(context, shared):
    return CentringClient(local_atoms(context.node_config["partition-id"]))


def kill_after(last_round):
    def between_rounds(server_round, arrays):
        if server_round == last_round:
            raise KeyboardInterrupt

    return between_rounds


@pytest.mark.parametrize(
    ("app", "options", "killed_after"),
    [
        (client_app(pulled_towards_the_fusion), {}, 2),
        (client_app(pulled_towards_the_fusion), {"fraction_train": 0.5}, 2),
        (client_app(pulled_towards_the_fusion), {}, 4),
        (client_app(centring), {"aggregator": CentringAggregator()}, 1),
        (plain_app(), {}, 2),
    ],
    ids=["all", "sampled", "after the last round", "between stages", "without client ids"],
)
def test_a_resumed_run_ends_like_an_unbroken_one(app, options, killed_after, tmp_path):
    def strategy(folder):
        return SPAHMStrategy(checkpoint_dir=tmp_path / folder, **options)

    unbroken = run(strategy("unbroken"), Network(app, OLD_NODES), 4)
    with pytest.raises(KeyboardInterrupt):
        run(strategy("broken"), Network(app, OLD_NODES), 4, evaluate_fn=kill_after(killed_after))
    resumed = run(strategy("broken"), Network(app, NEW_NODES), 4)
    assert_same_arrays(resumed, unbroken)
    played = [
        r for r, metrics in resumed.train_metrics_clientapp.items() if "aggregated" in metrics
    ]
    assert played == [r for r in unbroken.train_metrics_clientapp if r > killed_after]
    assert [path.name for path in (tmp_path / "broken").iterdir()] == [FILE]


def test_nameless_uploads_of_the_earlier_run_are_dropped_aloud(tmp_path, caplog):
    run(SPAHMStrategy(checkpoint_dir=tmp_path), Network(plain_app(), OLD_NODES))
    result = run(SPAHMStrategy(checkpoint_dir=tmp_path), Network(plain_app(), [10, 98, 99]), 2)
    assert result.train_metrics_clientapp[2]["num-uploads"] == 3
    assert "Dropped 5 uploads" in caplog.text


def test_a_checkpoint_that_leaves_no_round_to_play_says_so(tmp_path, caplog):
    for num_rounds in (1, 2):
        run(SPAHMStrategy(checkpoint_dir=tmp_path), Network(plain_app(), OLD_NODES), num_rounds)
    assert "already holds" not in caplog.text
    run(SPAHMStrategy(checkpoint_dir=tmp_path), Network(plain_app(), OLD_NODES), 2)
    assert "already holds round 2" in caplog.text


def test_a_kill_while_writing_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise KeyboardInterrupt

    run(SPAHMStrategy(checkpoint_dir=tmp_path), Network(plain_app(), OLD_NODES))
    before = (tmp_path / FILE).read_bytes()
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(KeyboardInterrupt):
        run(SPAHMStrategy(checkpoint_dir=tmp_path), Network(plain_app(), OLD_NODES), 2)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_resumes(version, tmp_path):
    """The file holds round 1 of six clients. Two of them play round 2."""
    shutil.copy(VERSION_1.with_stem(f"checkpoint-v{version}"), tmp_path / FILE)
    app = client_app(pulled_towards_the_fusion)
    result = run(SPAHMStrategy(family=FAMILY, checkpoint_dir=tmp_path), Network(app, [7, 8]), 2)
    assert list(result.train_metrics_clientapp) == [2]
    assert result.train_metrics_clientapp[2]["num-uploads"] == 6
    np.testing.assert_array_equal(np.sort(arrays_of(result)["counts"]), [1, 2, 3, 3, 4, 4])


@pytest.mark.parametrize(
    ("kind", "version", "cause"),
    [
        ("checkpoint", 4, "Upgrade"),
        ("fusion", 1, "got torch-spahm/fusion"),
        ("checkpoint", 1, "lacks"),
        ("checkpoint", 2, "lacks"),
    ],
)
def test_other_files_get_a_clear_error(kind, version, cause, tmp_path):
    write_tensors(tmp_path / FILE, kind, version, {"x": torch.ones(1)}, {})
    with pytest.raises(FormatError, match=cause):
        SPAHMStrategy(checkpoint_dir=tmp_path)


def test_the_checkpoint_of_another_kind_of_model_is_refused(tmp_path):
    shutil.copy(VERSION_1, tmp_path / FILE)
    with pytest.raises(FormatError, match="of CentringAggregator, got one of Aggregator"):
        SPAHMStrategy(aggregator=CentringAggregator(), checkpoint_dir=tmp_path)


@given(where=st.floats(0, 1, exclude_max=True), mask=st.integers(1, 255), truncate=st.booleans())
def test_damage_anywhere_is_noticed_or_harmless(where, mask, truncate, tmp_path_factory):
    data = bytearray(VERSION_1.read_bytes())
    at = int(where * len(data))
    data[at] ^= mask
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    path.write_bytes(data[:at] if truncate else data)
    try:
        state = checkpoints.load(path, Aggregator())
    except FormatError:
        return
    torch.testing.assert_close(state.arrays, checkpoints.load(VERSION_1, Aggregator()).arrays)


class Shrinking(Aggregator):
    def __init__(self, factor=1.0, anchors=None, **options):
        super().__init__(**options)
        self._factor, self.anchors, self.calls = factor, anchors, []


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ({"factor": 1}, {"factor": 0.5}, r"factor=1 \(now 0.5\)"),
        ({"anchors": torch.zeros(99)}, {"anchors": torch.ones(99)}, "anchors="),
        ({"family": Gaussian(noise_variance=1)}, {"family": Gaussian(noise_variance=2)}, "family="),
        ({}, {"prior": BetaBernoulli(mass=3)}, "prior=None"),
    ],
)
def test_other_settings_are_refused_by_name(first, second, named, tmp_path):
    def resume(aggregator, rounds):
        strategy = SPAHMStrategy(aggregator=aggregator, checkpoint_dir=tmp_path)
        return run(strategy, Network(plain_app(), OLD_NODES), rounds)

    resume(Shrinking(**first), 1)
    with pytest.raises(FormatError, match=named):
        resume(Shrinking(**second), 2)
    same = Shrinking(**first, device="cpu")
    same.calls.append("not a setting")
    assert list(resume(same, 2).train_metrics_clientapp) == [2]
