import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.tables.sites import shop


@pytest.mark.slow
def test_fit_and_predict_keep_users_text_as_text(cli):
    def labelled(frame):
        return frame.assign(price=np.where(frame["size"] > 0, "=1+1", "007"), note="@x")

    both = pd.concat(labelled(shop(j, 40)).assign(shop=f"$[b]{j}") for j in range(2))
    both.to_csv("sales.csv", index=False)
    options = "--target price --site-column shop --max-inducing 4 --out o"
    status, out, _ = cli("fit", "sales.csv", *options.split())
    assert status == 0
    assert "$[b]1" in out
    assert "Dropped the column 'note': it has one value." in out
    methods = json.loads(Path("o/results.json").read_text())["methods"]
    assert all(methods[name]["accuracy"] > 0.8 for name in ("local", "fused", "pooled"))
    assert methods["personal"]["auc"] > 0.9
    assert all(Path(f"o/{n}.png").read_bytes().startswith(b"\x89PNG") for n in ("sites", "inputs"))

    Path("new.csv").write_text("note;colour;size\n@x;red;-2,5\n;blue;2,5\n")
    assert cli("predict", "o", "new.csv", "--keep", "note", "--site", "$[b]1").status == 0
    found = pd.read_csv("predictions.csv", dtype={"prediction": str}, keep_default_na=False)
    assert found.iloc[:, :2].to_numpy().tolist() == [["'@x", "007"], ["", "'=1+1"]]
    assert found["probability_=1+1"].round().tolist() == [0, 1]
    assert "would overwrite" in cli("predict", "o", "new.csv", "--out", "new.csv").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.csv --target price", "got 1. Give one file a site, or"),
        ("a.csv ./a.csv", "given twice"),
        ("a.csv c.csv", "c.csv: No such file"),
        ("a.csv b.csv --target cost", "a.csv has no column 'cost'. It has size, colour, price."),
        ("a.csv bare.csv", "bare.csv: expected a table with a row of column names"),
        ("a.csv --site-column size", "rows enough"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, arguments, cause):
    for name in "ab":
        shop(0, 10).to_csv(f"{name}.csv", index=False)
    Path("bare.csv").write_text("1,2\n3,4\n")
    status, out, err = cli("fit", *arguments.split())
    assert (status, out) == (1, "")
    assert cause in err.splitlines()[-1]
    assert not list(Path("results/fit").glob("*"))


def test_fuse_points_to_fit_and_writes_no_formula(cli):
    shop(0).to_csv("rows.csv", index=False)
    assert "use torch-spahm fit" in cli("fuse", "rows.csv").err
    Path("=a.csv").write_text("=1+1,-b\n-1.5,2\n")
    assert cli("fuse", "=a.csv").status == 0
    assert Path("results/fuse/atoms.csv").read_text() == "'=1+1,'-b\n-1.5,2.0\n"
    assert "\n'=a.csv,0,0" in Path("results/fuse/assignments.csv").read_text()
