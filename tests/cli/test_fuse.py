import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from tests.families.cases import SOURCES
from torch_spahm import Fusion, fuse

OUT = Path("results/fuse")


def written_atoms():
    return pd.read_csv(OUT / "atoms.csv", dtype=str).map(float)


def test_every_format_gives_what_the_library_gives(cli):
    local = [*SOURCES["gaussian"].draw(clients=7)[0], np.empty((0, 8))]
    columns = list("abcdefgh")
    pd.DataFrame(local[0], columns=columns).to_csv("0.csv", index_label="index")
    reordered = pd.DataFrame(local[1], columns=list("ABCDEFGH")).iloc[:, ::-1]
    reordered.to_csv("1.csv", sep=";", decimal=",", index=False)
    np.save("2.npy", local[2])
    np.savez("3.npz", anything=local[3])
    torch.save({"weight": torch.tensor(local[4])}, "4.pt")
    save_file({"weight": torch.tensor(local[5])}, "5.safetensors")
    Path("6.json").write_text(json.dumps(local[6].tolist()))
    Path("7.txt").touch()
    files = sorted(map(str, Path().glob("?.*")))

    status, out, err = cli("fuse", *files)
    expected = fuse(local)
    assert status == 0
    assert f"Global atoms: {len(expected.atoms)}" in out
    assert "7.txt holds no atoms" in err
    assert list(written_atoms()) == columns
    np.testing.assert_array_equal(written_atoms(), expected.atoms)
    assert pd.read_csv(OUT / "assignments.csv").to_numpy().tolist() == [
        [name, row, atom]
        for name, own in zip(files, expected.assignments, strict=True)
        for row, atom in enumerate(own.tolist())
    ]
    assert Fusion.load(OUT / "fusion.safetensors").atoms.equal(expected.atoms)
    assert (OUT / "sharing.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "options"), [("weighted", "--weighted"), ("counts", "--family dirichlet-multinomial")]
)
def test_other_families(cli, name, options):
    local = SOURCES[name].draw(clients=4)[0]
    for client, atoms in enumerate(local):
        np.savez(f"{client}.npz", means=atoms, other=[1])
    files = sorted(Path().glob("*.npz"))
    assert cli("fuse", *files, "--key", "means", *options.split()).status == 0
    np.testing.assert_array_equal(written_atoms(), fuse(local, family=SOURCES[name].family).atoms)


def test_the_index_that_pandas_writes_is_no_column(cli):
    pd.DataFrame({"x": [1.5, 9.0], "y": [2.5, -4.0]}).to_csv("a.csv")
    assert cli("fuse", "a.csv").status == 0
    assert list(written_atoms()) == ["x", "y"]


def test_noise_settles_what_little_data_cannot(cli):
    Path("a.csv").write_text("0.0\n")
    Path("b.csv").write_text("1.0\n")
    assert "give --noise" in cli("fuse", "a.csv", "b.csv").out
    assert "Global atoms: 1." in cli("fuse", "a.csv", "b.csv", "--noise", 5).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.csv missing.npy", "missing.npy: No such file"),
        ("a.csv ./a.csv", "given twice"),
        ("a.csv .", "is a folder"),
        ("a.csv atoms.csv --out .", "would overwrite atoms.csv"),
        ("a.csv wide.npy", "wide.npy: expected atoms of width 2, as a.csv has"),
        ("a.csv other.csv", "only one of them has 'y'"),
        ("a.csv typo.csv", "typo.csv, line 2, column 2"),
        ("a.csv nan.npy", "nan.npy, row 0, column 1"),
        ("a.csv flat.npy", "flat.npy: expected atoms of shape"),
        ("a.csv objects.npy", "never loaded"),
        ("a.csv module.pt", "never loaded"),
        ("a.csv two.npz", "holds first, second. Choose one array with --key"),
        ("a.csv --family binary-features", "a.csv, row 0, column 1 (counting from 0): Binary"),
        ("a.csv --family gamma-poisson --noise 1", "go with --family gaussian"),
        ("a.csv --out other.csv", "Cannot write"),
        ("empty.csv", "every file is empty"),
        *((f"cut.{kind}", "damaged") for kind in ("npy", "npz", "pt", "safetensors", "json")),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, arguments, cause):
    texts = {"a": "x,y\n1,2\n", "other": "x,z\n1,2\n", "typo": "x,y\n1,o\n", "empty": ""}
    for name, text in texts.items():
        Path(f"{name}.csv").write_text(text)
    for name, array in {"wide": [[1, 2, 3]], "nan": [[1, np.nan]], "flat": [1, 2]}.items():
        np.save(name, array)
    np.save("objects", np.array([[None]]))
    np.savez("two", first=[[1, 2]], second=[[3, 4]])
    torch.save(torch.nn.ReLU(), "module.pt")
    if arguments.startswith("cut"):
        Path(arguments).write_bytes(Path("two.npz").read_bytes()[:60])

    status, out, err = cli("fuse", *arguments.split())
    assert (status, out) == (1, "")
    assert cause in err.splitlines()[-1]
    assert not list(OUT.glob("*"))
