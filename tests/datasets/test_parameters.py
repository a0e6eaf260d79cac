import io

import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch

from torch_spahm.datasets._parameters import read_parameter_sets
from torch_spahm.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

ATOMS = np.arange(12).reshape(4, 3) * 1.5 + 0.25
FRAME = pd.DataFrame(ATOMS, columns=list("abc"))
BARE = FRAME.to_csv(sep=" ", header=False, index=False)


def r_table(header, labels, gap):
    lines = BARE.replace(" ", gap).splitlines(keepends=True)
    return header + "".join(f'"{n}"{gap}{line}' for n, line in zip(labels, lines, strict=True))


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="atoms.txt", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_parameter_sets([tmp_path / name], **options).atoms[0].numpy()

    return read


FILES = {
    "saved-twice.csv": FRAME.reset_index().to_csv(),
    "worded-index.csv": FRAME.set_axis(list("wxyz")).rename_axis("topic").to_csv(),
    "numbered-columns.csv": FRAME.set_axis([400, 500, 600], axis=1).to_csv(),
    "r-sorted.txt": r_table('"a" "b" "c"\n', [3, 1, 7, 4], " "),
    "r-named.txt": r_table('"a" "b" "c"\n', ["New York", "x", "y", "z"], " "),
    "r-matrix.csv": r_table('"","1","2","3"\n', [1, 2, 3, 4], ","),
    "r-no-row-names.txt": '"400" "500" "600"\n' + BARE,
    "commented.txt": "# centres, k = 4\n# made by a long run\n" + BARE,
    "octave.mat": "# name: x\n# type: matrix\n# rows: 4\n# columns: 3\n" + BARE,
    "plain.mat": saved(lambda f: scipy.io.savemat(f, {"centres": ATOMS, "k": 4})),
    "packed.mat": saved(lambda f: scipy.io.savemat(f, {"s": {"c": ATOMS}}, do_compression=True)),
    "old.mat": saved(lambda f: scipy.io.savemat(f, {"centres": ATOMS}, format="4")),
    "a.ckpt": saved(lambda f: torch.save({"epoch": 3, "state": {"w": torch.tensor(ATOMS)}}, f)),
    "numpy.bin": saved(lambda f: np.save(f, ATOMS)),
    "frame.parquet": FRAME.rename_axis("cluster").to_parquet(),
    "frame.xlsx": saved(FRAME.to_excel),
    **{f"{form}.json": FRAME.to_json(orient=form) for form in ("columns", "records", "split")},
}


@pytest.mark.parametrize("name", FILES)
def test_what_other_tools_write(read, name):
    np.testing.assert_array_equal(read(FILES[name], name), ATOMS)


def test_a_column_that_may_be_an_index_names_the_option(read):
    counted = FRAME.set_axis([2, 0, 3, 1]).rename_axis("cluster").to_csv()
    with pytest.warns(UserWarning, match="counts the rows, and is left out.*--no-index"):
        np.testing.assert_array_equal(read(counted), ATOMS)
    assert read(counted, index=False)[:, 0].tolist() == [2, 0, 3, 1]
    sizes = FRAME.set_axis([20, 7, 31, 12]).rename_axis("size").to_csv()
    with pytest.warns(UserWarning, match="may be an index, but is kept"):
        assert read(sizes).shape == (4, 4)
    np.testing.assert_array_equal(read(sizes, index=True), ATOMS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("400 500 600\n" + BARE, "data or a header.*--header"),
        (b"MATLAB 7.3 MAT-file" + bytes(200), "save.*-v7"),
        (b"X\n\0\0\0\3", "write.csv"),
        (b"abc\1\2\3\4def", "binary file"),
        (FILES["plain.mat"][:200], "damaged"),
    ],
    ids=range(5),
)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_many_rows_point_to_fit(read):
    with pytest.warns(UserWarning, match="120 rows, each taken for one atom.*torch-spahm fit"):
        read(BARE * 30)
