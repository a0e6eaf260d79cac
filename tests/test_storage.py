from pathlib import Path

import pytest
import torch

from benchmarks.problems import simulated
from torch_spahm import FormatError, Fusion, fuse
from torch_spahm._atomic import atomic_path
from torch_spahm._storage import write_tensors

ATOMS = simulated(6, 8, 3, 0.3).local_atoms


@pytest.mark.parametrize("local_atoms", [[*ATOMS, []], [[], []]])
def test_a_fusion_comes_back_whole(local_atoms, device, tmp_path):
    fusion = fuse(local_atoms, device=device)
    fusion.save(tmp_path / "new folder" / "fusion")
    loaded = Fusion.load(tmp_path / "new folder" / "fusion")
    for name in ("atoms", "assignments", "counts", "confidence", "log_joint", "converged"):
        expected = getattr(fusion, name)
        torch.testing.assert_close(getattr(loaded, name), expected, check_device=False)
    assert loaded.prior == fusion.prior
    torch.testing.assert_close(vars(loaded.family), vars(fusion.family), check_device=False)
    assert loaded.match(ATOMS[1]).tolist() == fusion.match(ATOMS[1]).tolist()


def test_format_version_1_opens():
    fusion = Fusion.load(Path(__file__).parent / "stored" / "fusion-v1.safetensors")
    assert [assignment.tolist() for assignment in fusion.assignments] == [[0, 1], [1, 0, 2], []]
    assert fusion.atoms.round().tolist() == [[0, 0], [10, 10], [-10, 10]]
    assert fusion.family.noise_variance.tolist() == [0.01, 0.01]
    assert fusion.match([[10, 10], [5, -5]]).tolist() == [1, -1]
    assert [own.isnan().tolist() for own in fusion.confidence] == [[True] * 2, [True] * 3, []]


def test_format_version_2_opens():
    fusion = Fusion.load(Path(__file__).parent / "stored" / "fusion-v2.safetensors")
    assert fusion.atoms.round().tolist() == [[0, 0], [10, -10]]
    assert fusion.family.degrees_of_freedom == 5
    assert torch.cat(fusion.confidence).min() > 0.9
    # The noise lies along the diagonal, so a step across it is a long way.
    assert [fusion.match([atom]).item() for atom in ([1, 1], [2, -2])] == [0, -1]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
)
def test_a_damaged_file_is_refused(damage, tmp_path):
    path = tmp_path / "fusion"
    fuse(ATOMS).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FormatError, match="damaged"):
        Fusion.load(path)


@pytest.mark.parametrize(
    ("kind", "version", "message"), [("fusion", 99, "Upgrade"), ("gp", 1, "expected.*fusion")]
)
def test_a_newer_or_foreign_file_is_refused(kind, version, message, tmp_path):
    write_tensors(tmp_path / "file", kind, version, {}, {})
    with pytest.raises(FormatError, match=message):
        Fusion.load(tmp_path / "file")


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    def interrupted(path):
        with atomic_path(path) as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        interrupted(tmp_path / "file")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_longest_file_name_can_be_written(tmp_path):
    write_tensors(tmp_path / ("x" * 255), "fusion", 1, {}, {})
    assert [path.name for path in tmp_path.iterdir()] == ["x" * 255]


def test_a_folder_is_refused_by_its_own_name(tmp_path):
    with pytest.raises(IsADirectoryError) as caught:
        write_tensors(tmp_path, "fusion", 1, {}, {})
    assert caught.value.filename == str(tmp_path)
