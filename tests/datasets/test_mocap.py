import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from tests.datasets.mocap_files import recordings, write_csv, write_matlab
from torch_spahm.datasets import read_mocap
from torch_spahm.errors import FormatError, InputError

MADE = recordings(run=2)
ONE_FRAME = {"7_01": (np.ones((1, 12)), np.array([3]))}


@pytest.mark.parametrize("made", [MADE, ONE_FRAME, MADE | ONE_FRAME])
def test_both_layouts_give_the_same_table(tmp_path, made):
    table = read_mocap(write_csv(tmp_path / "csv", made))
    np.testing.assert_array_equal(table.iloc[:, 4:], np.vstack([x for x, _ in made.values()]))
    assert table["label"].tolist() == [label for _, labels in made.values() for label in labels]
    assert set(table.loc[table["label"] == 3, "action"]) == {"Bow"}
    assert set(table["subject"]) == {name[0] for name in made}
    pd.testing.assert_frame_equal(read_mocap(write_matlab(tmp_path / "mocap6.mat", made)), table)
    pd.testing.assert_frame_equal(read_mocap(tmp_path), table)


def test_file_names_may_be_in_any_case(tmp_path):
    folder = write_csv(tmp_path / "csv", MADE)
    table = read_mocap(folder)
    for path in [*folder.iterdir(), write_matlab(tmp_path / "mocap6.mat", MADE)]:
        path.rename(path.with_name(path.name.upper()))
    pd.testing.assert_frame_equal(read_mocap(folder), table)
    pd.testing.assert_frame_equal(read_mocap(tmp_path), table)


def test_actions_without_names_go_by_their_numbers(tmp_path):
    folder = write_csv(tmp_path / "csv", MADE)
    (folder / "labels.csv").unlink()
    assert set(read_mocap(folder)["action"]) == {"1", "2", "3"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda table: table.drop(columns="lfoot.rx"), "1_01.csv: expected a column named lfoot"),
        (lambda table: table.assign(label=[1, "", 2, 2]), "1_01.csv, line 3, column label"),
        (lambda table: table.assign(label=1.5), "sequence 1_01: .* a whole label"),
        (lambda table: table[:0], "sequence 1_01: expected at least one frame"),
    ],
)
def test_a_bad_table_is_named(tmp_path, edit, message):
    path = write_csv(tmp_path / "csv", MADE) / "1_01.csv"
    edit(pd.read_csv(path)).to_csv(path, index=False)
    with pytest.raises(FormatError, match=message):
        read_mocap(path.parent)


def test_a_damaged_or_foreign_matlab_file_is_refused(tmp_path):
    path = write_matlab(tmp_path / "mocap6.mat", MADE)
    whole = path.read_bytes()
    savemat(path, {"X": np.ones(3)})
    for content in (path.read_bytes(), b"", b"<html>" * 50, whole[:400], whole[:200] + whole[210:]):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=r"expected mocap6\.mat, as published"):
            read_mocap(path)


@pytest.mark.parametrize("name", ["", "absent"])
def test_without_data_it_says_where_to_get_it(tmp_path, name):
    with pytest.raises(InputError, match="michaelchughes/mocap6dataset"):
        read_mocap(tmp_path / name)


def test_the_real_sequences(real_data):
    table = read_mocap(real_data / "mocap6")
    assert table.shape == (2058, 16)
    assert table.groupby("subject")["sequence"].nunique().to_dict() == {"13": 3, "14": 3}
    assert table["action"].nunique() == 12
