import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array

from benchmarks.problems import simulated
from tests.oracles import grouping
from torch_spahm import InputError, fuse, gp, hmm

PROBLEM = simulated(8, 10, 6, 0.5, 0.6)
ATOMS = PROBLEM.local_atoms


@pytest.mark.parametrize("copies", [1, 2, 7])
@pytest.mark.parametrize("atoms", [ATOMS[0], ATOMS[0][:1], ATOMS[0][:, :1], np.ones((2, 3))])
def test_one_client_or_identical_clients_get_their_atoms_back(atoms, copies):
    fusion = fuse([atoms] * copies)
    assert fusion.counts.tolist() == [copies] * len(atoms)
    for assignment in fusion.assignments:
        assert fusion.atoms[assignment].numpy() == pytest.approx(atoms, abs=1e-8)


def test_exact_copies_match_among_private_atoms():
    fusion = fuse([[[0, 0], [5, 5], [9, 1]], [[5, 5], [0, 0], [-3, 7]]])
    assert grouping(fusion.assignments) == [[0, 1, 2], [1, 0, 3]]


def test_two_identical_clients_do_not_shut_out_the_rest():
    assert grouping(fuse([*ATOMS[:3], ATOMS[0]]).assignments) == grouping(
        [*PROBLEM.truth[:3], PROBLEM.truth[0]]
    )


def test_a_handful_of_atoms_is_enough():
    assert grouping(fuse([[[0], [10]], [[10.1], [0.1]]]).assignments) == [[0, 1], [1, 0]]


@pytest.mark.parametrize("empty", [[], np.empty((0, 6)), torch.empty(0)])
def test_empty_clients(empty):
    fusion = fuse([empty, *ATOMS, *[empty] * 30])
    assert grouping(fusion.assignments) == grouping([[], *PROBLEM.truth, *[[]] * 30])
    nothing = fuse([empty, empty])
    assert len(nothing.atoms) == 0
    assert nothing.match([[1.0] * 6]).tolist() == [-1]


@pytest.mark.parametrize("shape", [(2, 5, 50), (5, 6, 16), (10, 20, 8), (30, 5, 2), (10, 3, 4)])
def test_independent_atoms_stay_apart_and_unmoved(shape):
    local_atoms = np.random.default_rng(0).normal(size=shape)
    fusion = fuse(local_atoms)
    assert fusion.counts.max() == 1
    assert fusion.atoms[fusion.assignments[0]].numpy() == pytest.approx(local_atoms[0])


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda x: np.c_[x, np.full(len(x), 0.1)], id="constant column"),
        pytest.param(lambda x: x * [1e-4, 1e4, 1, 1e4, 1e-4, 1], id="units 1e8 apart"),
        pytest.param(lambda x: x * 1e-8, id="scaled"),
        pytest.param(lambda x: x + 1e8, id="shifted"),
        pytest.param(lambda x: (x + 1e5).astype(np.float32), id="float32 far from zero"),
        pytest.param(lambda x: torch.tensor(x).half(), id="float16"),
        pytest.param(lambda x: torch.tensor(x).bfloat16(), id="bfloat16"),
        pytest.param(lambda x: (4 * x).round().astype(np.int8), id="int8"),
        pytest.param(lambda x: x.tolist(), id="nested lists"),
        pytest.param(lambda x: list(torch.tensor(x, requires_grad=True)), id="list of rows"),
        pytest.param(lambda x: torch.tensor(x, requires_grad=True), id="requires grad"),
        pytest.param(lambda x: x.astype(">f8")[:, ::-1], id="big-endian view"),
    ],
)
def test_awkward_columns_and_types(change, device):
    local_atoms = [change(atoms) for atoms in ATOMS]
    fusion = fuse(local_atoms, device=device)
    assert grouping(fusion.assignments) == grouping(PROBLEM.truth)
    assert fusion.atoms.isfinite().all()
    assert not fusion.atoms.requires_grad


@pytest.mark.parametrize(
    ("given", "expected"),
    [(torch.half, torch.float), (torch.float, torch.float), (torch.int64, torch.double)],
)
def test_result_dtype(given, expected):
    assert fuse([torch.tensor(atoms).to(given) for atoms in ATOMS]).atoms.dtype == expected


@pytest.mark.parametrize("far", [[1e6] * 6, [0, 0, -1e6, 0, 0, 0], [1e30] * 6])
def test_a_far_atom_stays_alone_and_harms_no_other(far):
    expected = fuse(ATOMS)
    fusion = fuse([*ATOMS[:-1], np.vstack([ATOMS[-1], far])])
    assert fusion.counts[fusion.assignments[-1][-1]] == 1
    assert fusion.atoms[fusion.assignments[-1][-1]].tolist() == far
    for atoms, before, after in zip(ATOMS, expected.assignments, fusion.assignments, strict=True):
        torch.testing.assert_close(fusion.atoms[after[: len(atoms)]], expected.atoms[before])


def test_a_far_atom_that_two_clients_hold_is_matched():
    local_atoms = [np.vstack([ATOMS[j], np.full(6, 1e4 + j / 2)]) for j in (0, 1)] + ATOMS[2:]
    first, second, *_ = fuse(local_atoms).assignments
    assert first[-1] == second[-1]


@pytest.mark.parametrize(
    ("local_atoms", "message"),
    [
        ([], "no clients"),
        ([[[1, 2]], [], [[1, 2], [3, np.nan]]], "Client 2, row 1, column 1.*NaN"),
        ([[[np.inf, 2]], [[1, 2]]], "Client 0, row 0, column 0.*inf"),
        ([[[1e200]]], "Client 0, row 0.*within"),
        ([[[10**400]]], "Client 0, row 0.*within"),
        ([[], [[1, 2]], [[1, 2, 3]]], "Client 2.*width 2, as client 1.*width 3"),
        ([[[1, 2], [3]]], "Client 0, row 1.*width 2"),
        ([[1, 2]], r"Client 0.*shape \(2,\)"),
        ([np.empty((3, 0))], r"Client 0.*shape \(3, 0\)"),
        ([[["a"]]], "Client 0.*real numbers"),
        ([[[1]], None], "Client 1.*real numbers"),
        ([[[1, 2], [3, None]]], "Client 0, row 1, column 1.*got None"),
        ([pd.DataFrame({"x": [1], "name": ["a"]})], "Client 0, row 0, column 1.*got 'a'"),
        ([[np.array(1.0), np.array(2.0)]], r"Client 0.*shape \(2,\)"),
        ([csr_array([[1j]])], "Client 0.*real numbers"),
        ([csr_array((2, 10**12))], "Client 0.*limit"),
        ([torch.ones(1, 1) * 1j], "Client 0.*real numbers"),
        ([np.ma.masked_equal([[1, 2]], 2)], "Client 0.*masked"),
        ([np.broadcast_to(0, (10**12, 2))], "Client 0.*limit"),
        ([torch.zeros(1, 1).expand(2, 10**12)], "Client 0.*limit"),
        ([np.broadcast_to(0, (10**4, 10**4))] * 1000, "limit"),
    ],
)
def test_bad_atoms_are_refused_with_the_cause(local_atoms, message):
    with pytest.raises(InputError, match=message):
        fuse(local_atoms)


@pytest.mark.parametrize(
    "option",
    [
        {"family": "gaussian"},
        {"prior": 1},
        {"warm_start": ATOMS},
        {"seed": -1},
        {"seed": 0.5},
        {"max_iterations": 0},
        {"device": "gpu"},
        {"device": "meta"},
        {"device": "cuda:99"},
    ],
)
def test_bad_options_are_refused_by_name(option):
    with pytest.raises((InputError, TypeError), match=next(iter(option))):
        fuse(ATOMS, **option)


@pytest.mark.parametrize("wrap", [csr_array, lambda atoms: pd.DataFrame(atoms).convert_dtypes()])
def test_sparse_matrices_and_nullable_data_frames(wrap):
    assert fuse([wrap(atoms) for atoms in ATOMS]).atoms.equal(fuse(ATOMS).atoms)


def test_data_frames_with_their_columns_in_another_order_are_refused():
    frame = pd.DataFrame({"x": [0, 10], "y": [5, -5]})
    with pytest.raises(InputError, match=r"Client 2: expected the columns \['x', 'y'\]"):
        fuse([frame, frame, frame[["y", "x"]]])
    assert fuse([frame, frame.set_axis(["a", "b"], axis=1)]).counts.tolist() == [2, 2]


def test_a_constant_column_stays_constant_across_precisions(device):
    wide = [np.c_[atoms, np.full(len(atoms), 0.1)] for atoms in ATOMS]
    mixed = [atoms.astype("f4" if client % 2 else "f8") for client, atoms in enumerate(wide)]
    assert grouping(fuse(mixed, device=device).assignments) == grouping(PROBLEM.truth)


def test_a_mapping_of_clients_is_refused():
    with pytest.raises(TypeError, match="sequence"):
        fuse(dict(enumerate(ATOMS)))


@pytest.mark.parametrize("seed", range(10))
def test_a_crowd_of_near_identical_atoms_is_matched(seed):
    rng = np.random.default_rng(seed)
    truth = np.vstack([np.zeros((40, 8)), rng.normal(size=(40, 8))])
    assert fuse(rng.normal(truth, 0.01, (6, 80, 8))).counts.tolist() == [6] * 80


@pytest.mark.parametrize("nullable", [False, True])
@pytest.mark.parametrize(
    "fit",
    [
        lambda x: gp.fit_sparse_gp(x, np.arange(30.0), 3, max_iterations=2).state_dict(),
        lambda x: hmm.fit_hmm(x, restarts=1).transitions,
    ],
    ids=["gp", "hmm"],
)
def test_boolean_and_nullable_columns_are_numbers(fit, nullable):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"size": random.normal(size=30), "sold": random.random(30) < 0.5})
    given = frame.convert_dtypes() if nullable else frame
    torch.testing.assert_close(fit(given), fit(frame.astype(float)))
    given.loc[4, "size"] = None
    with pytest.raises(InputError, match=r"(row|frame) 4, (column 'size'|channel 0)"):
        fit(given)
