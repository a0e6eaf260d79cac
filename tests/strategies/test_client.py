from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tests.strategies.federations import (
    CentringAggregator,
    Network,
    arrays_of,
    local_atoms,
    run,
)
from torch_spahm import InputError
from torch_spahm.strategies import SPAHMStrategy, client_app, load_tensors, save_tensors, simulate


def own_atoms(context, shared):
    return local_atoms(context.node_config["partition-id"])


def test_tensors_on_any_device_and_their_metrics_travel(device):
    def train(context, shared):
        atoms = torch.tensor(own_atoms(context, shared), device=device, requires_grad=True)
        return atoms.bfloat16(), {"loss": atoms.new_tensor(2.0), "done": True}

    def evaluate(context, shared):
        return {"size": np.float32(len(shared["assignment"])), "num-examples": np.int64(1)}

    result = simulate(SPAHMStrategy(), client_app(train, evaluate), 3)
    assert result.train_metrics_clientapp[1]["loss"] == 2
    assert np.isclose(result.evaluate_metrics_clientapp[1]["size"], 3)


def test_receive_gets_the_last_result_without_an_evaluation():
    received, evaluated = [], []
    app = client_app(
        own_atoms,
        lambda *_: evaluated.append(1),
        receive=lambda _, shared: received.append(shared["atoms"]),
    )
    result = simulate(SPAHMStrategy(fraction_evaluate=0), app, 4, num_rounds=2)
    assert not evaluated
    np.testing.assert_array_equal(received, [arrays_of(result)["atoms"]] * 4)


def test_a_model_is_kept_between_messages_for_its_own_node_only():
    trained, restored = {}, {}

    def train(context, shared):
        model = torch.nn.BatchNorm1d(2)
        assert load_tensors(context, "model") is None
        model(torch.tensor(own_atoms(context, shared), dtype=torch.float32))
        save_tensors(context, "model", model.state_dict())
        trained[context.node_id] = model.state_dict()
        return own_atoms(context, shared)

    def receive(context, shared):
        model = torch.nn.BatchNorm1d(2)
        model.load_state_dict(load_tensors(context, "model"))
        restored[context.node_id] = model.state_dict()

    simulate(SPAHMStrategy(), client_app(train, receive=receive), 3)
    assert len(restored) == 3
    torch.testing.assert_close(restored, trained, rtol=0, atol=0)


def test_an_assignment_for_an_earlier_upload_is_withheld():
    has_assignment = {}

    def receive(context, shared):
        has_assignment[context.node_id, shared.config["server-round"]] = "assignment" in shared

    def lose_one_in_round_two(replies):
        return replies[1:] if replies[0].metadata.group_id == "2" else replies

    network = Network(client_app(own_atoms, receive=receive), [7, 8, 9], lose_one_in_round_two)
    run(SPAHMStrategy(), network, 3)
    assert [key for key, has in has_assignment.items() if not has] == [(7, 2)]


def test_plain_atoms_cannot_answer_another_stage():
    with pytest.raises(InputError, match="arrays by name for the stage 'centre'"):
        simulate(SPAHMStrategy(aggregator=CentringAggregator()), client_app(own_atoms), 2)


def test_atoms_may_be_a_list_of_parameters():
    app = client_app(lambda *given: list(torch.tensor(own_atoms(*given), requires_grad=True)))
    assert simulate(SPAHMStrategy(), app, 3).train_metrics_clientapp[1]["num-accepted"] == 3


@pytest.mark.parametrize(
    ("trained", "evaluated", "cause"),
    [
        (None, {}, "atoms for the stage 'match', got None"),
        ((np.ones((3, 2)), 10), {}, "'atoms' to be a tensor"),
        (torch.nn.Identity(), {}, "'atoms' to be a tensor"),
        ((np.ones((3, 2)), {"site": "Oslo"}), {}, "the metric 'site', got str"),
        (np.ones((3, 2)), 0.5, "a dict of metrics"),
    ],
)
def test_a_wrong_return_value_is_named(trained, evaluated, cause, caplog):
    with pytest.raises(InputError, match=cause) if evaluated == {} else nullcontext():
        simulate(SPAHMStrategy(), client_app(lambda *_: trained, lambda *_: evaluated), 2)
    assert cause in caplog.text
