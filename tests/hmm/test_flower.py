import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.hmm.chains import CORNERS, gaussian_hmm
from torch_spahm import Gaussian, InputError
from torch_spahm.hmm import FusedHMM, HMMAggregator, HMMClient, fuse_models
from torch_spahm.strategies import Limits, SPAHMStrategy, client_app, simulate

HELD = [[0, 1, 2], [3, 2], [1, 4, 3, 0]]
MODELS = [gaussian_hmm(CORNERS[held], frames=100 * (j + 1)) for j, held in enumerate(HELD)]


def federate(train, count, num_rounds=1, receive=None, **options):
    strategy = SPAHMStrategy(aggregator=HMMAggregator(), min_available_nodes=count, **options)
    app = client_app(lambda c, s: train(c.node_config["partition-id"], s), receive=receive)
    return simulate(strategy, app, count, num_rounds=num_rounds)


def test_the_strategy_gives_what_plain_python_gives_and_leaves_out_another_width():
    models = [*MODELS, gaussian_hmm(np.eye(3))]
    result = federate(lambda j, _: HMMClient(models[j]), 4)
    assert result.train_metrics_clientapp[1]["num-rejected"] == 1
    fused = FusedHMM.from_arrays(result.arrays)
    assert fused.score(CORNERS) == pytest.approx(fuse_models(MODELS).score(CORNERS), rel=1e-12)


@pytest.mark.parametrize("shift", [1e29, 1e30, -1e30])
def test_a_model_that_fails_only_beside_the_others_is_left_out(shift, caplog):
    models = [*MODELS, gaussian_hmm(CORNERS[:2] + shift)]
    result = federate(lambda j, _: HMMClient(models[j]), 4, limits=Limits(max_ratio=np.inf))
    assert result.train_metrics_clientapp[1]["num-rejected"] == 1
    assert "too far apart" in caplog.text
    fused = FusedHMM.from_arrays(result.arrays)
    assert fused.score(CORNERS) == pytest.approx(fuse_models(MODELS).score(CORNERS), rel=1e-12)


def test_states_keep_their_numbers_when_a_client_finds_another():
    later = [gaussian_hmm(CORNERS[[5, 4, 2]]), gaussian_hmm(CORNERS[[5, 3, 2, 4]]), MODELS[2]]
    seen = []

    def train(j, shared):
        return HMMClient((MODELS if shared.config["server-round"] == 1 else later)[j])

    def receive(context, shared):
        if context.node_config["partition-id"] == 2:
            seen.append((FusedHMM.from_arrays(shared), shared["assignment"]))

    federate(train, 3, num_rounds=2, receive=receive)
    (first, _), (last, assignment) = seen[0], seen[-1]
    np.testing.assert_allclose(last.means, [*first.means.tolist(), CORNERS[5]], atol=0.02)
    np.testing.assert_allclose(last.means[assignment], MODELS[2].means, atol=0.02)
    assert last.counts[assignment].tolist() == [1, 3, 2, 1]
    assert last.score(CORNERS) == pytest.approx(fuse_models(later).score(CORNERS), rel=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frames": None}, "got no frames"),
        ({"frames": [1.0, 0.0]}, "frames: expected a positive count"),
        ({"frames": [1.0]}, r"frames: expected shape \(2,\)"),
        ({"start": [0.5, 0.6]}, "start: expected probabilities"),
        ({"transitions": [[2.0, -1.0], [0.0, 1.0]]}, "transitions: expected probabilities"),
        ({"num_channels": 0}, "num_channels: expected a positive integer"),
        ({"num_channels": 3}, "expected 9 or 27 columns for 3 channels, got 5"),
        ({"noise_prior": -1}, "noise_prior: expected"),
        ({"atoms": []}, "a row for each state"),
        ({"atoms": [[0, 0, 1, 0, 1], [0, 0, 1, 2, 1]]}, "state 1: expected a positive definite"),
    ],
)
def test_an_unsound_reply_is_refused(change, message):
    reply = dict(HMMClient(MODELS[1]).reply("match", {})) | change
    reply = {name: torch.as_tensor(value) for name, value in reply.items() if value is not None}
    with pytest.raises(InputError, match=message):
        HMMAggregator().check("match", {}, reply)


def test_the_wrong_aggregator_is_named():
    with pytest.raises(InputError, match="aggregator that goes with HMMClient"):
        HMMClient(MODELS[0]).reply("sums", {})
    with pytest.raises(InputError, match="result of an HMMAggregator, got no transitions"):
        FusedHMM.from_arrays({"atoms": torch.ones(1, 5), "counts": torch.ones(1)})


def test_the_tutorial_runs(tmp_path, monkeypatch, capsys):
    script = Path(__file__).parents[2] / "examples" / "federated_hmms.py"
    monkeypatch.setattr(sys, "argv", [script.name, "--out", str(tmp_path)])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert "[3, 4, 3] local states became 5." in printed
    assert "Through Flower: FusedHMM(5 states" in printed
    assert float(printed.splitlines()[-1].split()[1]) > 0.95
    assert (tmp_path / "regimes.png").stat().st_size > 0


def test_a_family_matches_states_by_their_means_alone(device):
    family = Gaussian(mean=0.0, prior_variance=100.0, noise_variance=0.01)
    shifted = gaussian_hmm(CORNERS[:2] + 0.05)
    assert fuse_models([MODELS[0], shifted], family=family, device=device).num_states == 3
    exacting = Gaussian(mean=0.0, prior_variance=100.0, noise_variance=1e-6)
    assert fuse_models([MODELS[0], shifted], family=exacting, device=device).num_states == 5
