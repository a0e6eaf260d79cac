import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from tests.hmm.chains import CORNERS, rotations, simulate
from torch_spahm import hmm
from torch_spahm.errors import ConvergenceWarning, FormatError, InputError
from torch_spahm.strategies import SPAHMStrategy, client_app
from torch_spahm.strategies import simulate as federate

SUBSETS = ([0, 1], [1, 2, 3], [0, 3], [2, 3])
MADE = [simulate(CORNERS, states=own, lengths=[120], seed=n) for n, own in enumerate(SUBSETS)]
SEQUENCES = [own.sequences[0] for own in MADE]
TRUTH = np.concatenate([own.paths[0] for own in MADE])


@pytest.fixture(scope="module")
def model():
    return hmm.fit_bphmm(SEQUENCES, "gaussian", iterations=30)


def test_it_finds_the_library_and_who_uses_what(model):
    assert adjusted_rand_score(TRUTH, torch.cat(model.paths)) > 0.98
    corners = torch.cdist(model.means, torch.tensor(CORNERS)).argmin(1)
    assert tuple(sorted(corners[row].tolist()) for row in model.features) == SUBSETS
    assert model.trace["iteration"].tolist() == list(range(31))


def test_it_decodes_a_sequence_with_a_new_subset(model):
    new = simulate(CORNERS, states=[0, 2], lengths=[100], seed=9)
    assert adjusted_rand_score(new.paths[0], model.decode(new.sequences[0])) > 0.95


def test_autoregression_tells_dynamics_apart():
    made = simulate(np.zeros((2, 2)), rotations(0.3, -1.2), lengths=[200] * 3, stay=0.97)
    model = hmm.fit_bphmm(made.sequences, "autoregressive", iterations=30)
    assert model.num_states == 2
    assert adjusted_rand_score(np.concatenate(made.paths), torch.cat(model.paths)) > 0.85


def test_constant_and_repeated_channels_change_nothing():
    made = simulate(np.zeros((2, 2)), rotations(0.3, -1.2), lengths=[100] * 2, stay=0.97)
    padded = [np.column_stack([np.full(len(x), 0.1), x, x @ [2, -1]]) for x in made.sequences]
    plain, model = (
        hmm.fit_bphmm(own, "autoregressive", iterations=20) for own in (made.sequences, padded)
    )
    assert model.num_states == 2
    assert torch.equal(torch.cat(model.paths), torch.cat(plain.paths))
    torch.testing.assert_close(model.means[:, 1:3], plain.means, atol=1e-3, rtol=0)
    assert adjusted_rand_score(plain.decode(made.sequences[0]), model.decode(padded[0])) > 0.9


def test_the_spahm_start_is_right_before_any_sweep():
    def monitor(states):
        return adjusted_rand_score(TRUTH, states)

    model = hmm.fit_bphmm(SEQUENCES, "gaussian", start="spahm", iterations=1, monitor=monitor)
    assert model.trace["monitor"][0] > 0.95


def test_units_change_nothing(model):
    scaled = hmm.fit_bphmm([x * [1e4, 1e-3] + 5 for x in SEQUENCES], "gaussian", iterations=30)
    assert torch.equal(torch.cat(scaled.paths), torch.cat(model.paths))


def test_it_saves_and_loads(model, tmp_path):
    model.save(path := tmp_path / "library.safetensors")
    loaded = hmm.BPHMM.load(path)
    assert loaded.score(SEQUENCES) == model.score(SEQUENCES)
    assert torch.equal(loaded.features, model.features)
    np.testing.assert_equal(loaded.trace, model.trace)
    with pytest.raises(FormatError, match="bp-hmm"):
        hmm.HMM.load(path)


def test_sites_share_one_library(model):
    elsewhere = simulate(CORNERS, states=[3, 4], lengths=[120] * 2, seed=5).sequences
    models = [model, hmm.fit_bphmm(elsewhere, "gaussian", iterations=30)]
    fused = hmm.fuse_models(models)
    assert sorted(fused.counts.tolist()) == [1, 1, 1, 1, 2]
    assert fused.means[fused.counts.argmax()].tolist() == pytest.approx(CORNERS[3], abs=0.3)

    strategy = SPAHMStrategy(aggregator=hmm.HMMAggregator(), min_available_nodes=2)
    app = client_app(lambda context, _: hmm.HMMClient(models[context.node_config["partition-id"]]))
    sent = hmm.FusedHMM.from_arrays(federate(strategy, app, 2).arrays)
    assert sent.score(elsewhere) == pytest.approx(fused.score(elsewhere))


def test_an_interrupt_keeps_the_best_state():
    calls = []

    def monitor(states):
        calls.append(states)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return 0

    with pytest.warns(ConvergenceWarning, match="Interrupted after 29 sweeps"):
        model = hmm.fit_bphmm(SEQUENCES, "gaussian", monitor=monitor)
    assert adjusted_rand_score(TRUTH, torch.cat(model.paths)) > 0.9


@pytest.mark.parametrize("cause", [KeyboardInterrupt(), None])
def test_an_interrupt_that_numba_wraps_is_still_one(cause, monkeypatch):
    def sweep(self, state):
        raise SystemError("returned a result with an exception set") from cause

    monkeypatch.setattr("torch_spahm.hmm._bp.chain.Chain._sweep", sweep)
    with pytest.warns(ConvergenceWarning) if cause else pytest.raises(SystemError):
        hmm.fit_bphmm(SEQUENCES)


def test_an_interrupt_during_the_matched_start_is_a_plain_one(monkeypatch):
    def climb(*_):
        raise SystemError("returned a result with an exception set") from KeyboardInterrupt()

    monkeypatch.setattr("torch_spahm.hmm._learner.climb", climb)
    with pytest.raises(KeyboardInterrupt):
        hmm.fit_bphmm(SEQUENCES, start="spahm")


def test_a_monitor_may_return_nothing(tmp_path):
    hmm.fit_bphmm(SEQUENCES, iterations=1, monitor=lambda states: None).save(tmp_path / "model")
    assert np.isnan(hmm.BPHMM.load(tmp_path / "model").trace["monitor"]).all()


@pytest.mark.slow
def test_chains_leave_no_copies_of_the_frames_on_disk(tmp_path, monkeypatch):
    def monitor(states):
        return sum(path.is_file() for path in tmp_path.rglob("*"))

    monkeypatch.setenv("JOBLIB_TEMP_FOLDER", str(tmp_path))
    frames = np.random.default_rng(0).normal(size=(12_000, 12))
    model = hmm.fit_bphmm(frames, iterations=10, chains=2, moves=(), monitor=monitor)
    assert np.nanmax(model.trace["monitor"]) == 0


@pytest.mark.slow
def test_chains_in_other_processes_draw_the_same(model):
    trace = hmm.fit_bphmm(SEQUENCES, "gaussian", iterations=30, chains=2).trace
    first, second = (trace["log_joint"][trace["chain"] == n] for n in range(2))
    assert first == pytest.approx(model.trace["log_joint"])
    assert second != pytest.approx(first)


@pytest.mark.parametrize(
    "sequences",
    [
        SEQUENCES[0],
        [SEQUENCES[0], SEQUENCES[1][:1]],
        [np.pad(x, [(0, 0), (0, 1)]) for x in SEQUENCES[:1]],
    ],
    ids=["one sequence", "one frame", "constant channel"],
)
def test_awkward_sequences(sequences):
    model = hmm.fit_bphmm(sequences, "gaussian", iterations=30, stickiness=0)
    assert adjusted_rand_score(MADE[0].paths[0], model.paths[0]) > 0.95


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        (SEQUENCES, {"start": "two"}, "start"),
        (SEQUENCES, {"start": TRUTH}, "start"),
        (SEQUENCES, {"monitor": 3}, "monitor: expected a function"),
        (SEQUENCES, {"monitor": lambda states: (1, 2)}, "monitor: .* one number"),
        (SEQUENCES, {"moves": "births"}, "moves"),
        (SEQUENCES, {"annealing": 2}, "annealing"),
        (SEQUENCES, {"chains": 0}, "chains"),
        ([SEQUENCES[0], SEQUENCES[1][:1]], {"emission": "autoregressive"}, "Sequence 1"),
        ([SEQUENCES[0] * np.nan], {}, "got nan"),
    ],
)
def test_bad_input_is_named(sequences, options, message):
    with pytest.raises(InputError, match=message):
        hmm.fit_bphmm(sequences, **options)
