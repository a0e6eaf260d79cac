"""Programs of stages, as a user writes them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.strategies.federations import TRUTH, local_atoms
from torch_spahm import Aggregator, FormatError, Fused, InputError, gp, run_rounds
from torch_spahm.aggregation import MATCH, Aggregate, Match, Program, Repeat, Site, Sum
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate


def counting(name, **options):
    """A stage that adds up the sites' numbers, and lists its totals."""

    def finish(state, total):
        return {name: torch.cat([state.get(name, torch.zeros(0)), total["value"][None]])}

    return Sum(name, statistics=lambda j, shared: {"value": 10.0**j}, finish=finish, **options)


ATOMS = Match(upload=lambda j, shared: local_atoms(j))


def federate(stages, fails=lambda j, server_round: False, rounds=None, **options):
    def train(context, shared):
        if fails(j := context.node_config["partition-id"], shared.config["server-round"]):
            raise ConnectionError("a blip")
        return Site(stages, j)

    strategy = SPAHMStrategy(aggregator=Program(stages), **options)
    result = simulate(strategy, client_app(train), 4, num_rounds=rounds)
    return Fused.from_arrays(result.arrays)


def totals(fused):
    return {name: fused.arrays[name].tolist() for name in "abc" if name in fused.arrays}


def test_stages_are_played_in_order_and_a_loop_ends_when_told():
    def has_two(state):
        return len(state.get("b", ())) == 2

    stages = [ATOMS, Repeat([counting("a"), counting("b")], 5, has_two), counting("c")]
    assert Program(stages).num_rounds == 12
    here = Fused.from_arrays(run_rounds(Program(stages), [Site(stages, j) for j in range(4)]))
    for fused in (here, federate(stages)):
        assert totals(fused) == {"a": [1111] * 2, "b": [1111] * 2, "c": [1111]}
        assert (len(fused.counts), fused.lost, fused.skipped) == (5, [], [])


def test_all_the_totals_of_a_subject_are_over_the_same_sites():
    stages = [Repeat([counting("a")], 3), counting("b", like="a"), counting("c")]
    fused = federate(stages, lambda j, server_round: j == 3 and server_round > 1)
    assert totals(fused) == {"a": [1111], "c": [111]}
    assert (fused.lost, fused.skipped) == (["3"], ["a", "b"])
    late = federate(stages, lambda j, server_round: j == 3 and server_round < 4)
    assert totals(late) == {"a": [111] * 3, "b": [111], "c": [1111]}


def test_a_stage_that_a_lost_site_cut_short_goes_on_when_the_run_is_resumed(tmp_path):
    stages = [ATOMS, Repeat([counting("a")], 3)]
    cut = federate(stages, lambda j, r: j == 0 and r > 2, checkpoint_dir=tmp_path)
    assert (totals(cut), cut.skipped) == ({"a": [1111]}, ["a"])
    whole = federate(stages, rounds=9, checkpoint_dir=tmp_path)
    assert (totals(whole), whole.lost, whole.skipped) == ({"a": [1111] * 3}, [], [])
    with pytest.raises(FormatError, match="stages="):
        federate([ATOMS, counting("b")], checkpoint_dir=tmp_path)


def test_a_run_with_too_few_rounds_says_what_it_skipped():
    assert federate([ATOMS, counting("a"), counting("b")], rounds=1).skipped == ["a", "b"]


def test_a_site_answers_only_its_own_stages():
    with pytest.raises(InputError, match=r"Client 0: .*stages \['match'\], got 'a'"):
        run_rounds(Program([counting("a")]), [Site([ATOMS], 0)])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ATOMS, "expected a list"),
        (lambda: [ATOMS, ATOMS], "each name once"),
        (lambda: [counting("match")], "no match's name"),
        (lambda: [Match("words", upload=print)], "needs combine"),
        (lambda: [Repeat([Repeat([ATOMS], 2)], 2)], "a list of Match and Sum"),
    ],
)
def test_a_program_that_cannot_run_is_refused_when_it_is_built(make, cause):
    with pytest.raises(InputError, match=cause):
        Program(make())


def test_an_aggregator_may_still_override_the_hooks():
    class Shifted(Aggregator):
        num_rounds = 2

        def next_stage(self, state):
            return MATCH if "atoms" not in state else None if "shift" in state else "sums"

        def aggregate(self, stage, state, replies):
            if stage == MATCH:
                return super().aggregate(stage, state, replies)
            return Aggregate({**state, "shift": sum(reply["sum"] for reply in replies)})

    class Client:
        def reply(self, stage, shared):
            return {"atoms": TRUTH} if stage == MATCH else {"sum": 2.0}

    assert run_rounds(Shifted(), [Client()] * 3)["shift"] == 6


@given(st.integers(0, 99), st.integers(-60, 60), st.integers(0, 11))
def test_column_moments_lose_no_digit_at_any_size_or_origin(seed, size, origin):
    random = np.random.default_rng(seed)
    parts = [10.0**size * (random.normal(size=(n, 1)) - 10.0**origin) for n in (4, 9, 30)]
    result = run_rounds(gp.ScalingAggregator(), map(gp.ScalingClient, parts))
    pooled = np.concatenate(parts).astype(np.longdouble)
    assert result["mean"].item() == pytest.approx(float(pooled.mean()), rel=1e-13)
    assert result["scale"].item() == pytest.approx(
        float(pooled.std()), rel=1e-15 * 10**origin + 1e-13
    )
