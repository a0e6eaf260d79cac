import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from torch_spahm.datasets._numbers import read_numbers
from torch_spahm.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "atoms.csv"

    def read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_numbers(path, **options)

    return read


@given(
    values=arrays(
        float,
        st.tuples(st.integers(1, 4), st.integers(2, 4)),
        elements=st.floats(allow_nan=False, allow_infinity=False),
    ),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,"]),
    labels=st.sampled_from(["none", "header", "header and index"]),
    title=st.sampled_from(["", "Atoms\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_numbers_come_back_exactly(read, values, marks, labels, title, encoding):
    frame = pd.DataFrame(values).add_prefix("x")
    text = frame.to_csv(
        sep=marks[0],
        decimal=marks[1],
        float_format="%.17e",
        header="header" in labels,
        index="index" in labels,
        index_label="index",
    )
    found = read((title + text).encode(encoding))
    assert np.array_equal(found, values)
    assert list(found) == list(frame if "header" in labels else range(values.shape[1]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1\n2.5\n", [[1], [2.5]]),
        ("x\n1\n", [[1]]),
        ("0,1\n2,3\n", [[0, 1], [2, 3]]),
        (",0,1\n0,5,6\n1,7,8\n", [[5, 6], [7, 8]]),
        ("Year,2024\na,b,c\n1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        ("id,a\n1,5\n2,6\n", [[5], [6]]),
        ("id,a\n7,5\n2,6\n", [[7, 5], [2, 6]]),
        (",a,b\nfirst,1,2\nsecond,3,4\n", [[1, 2], [3, 4]]),
        ("1.234;2,5\n", [[1234, 2.5]]),
        ("1,234;2.5\n", [[1234, 2.5]]),
        ("1.234;2\n", [[1.234, 2]]),
        ("  1   2\n 30  40\n", [[1, 2], [30, 40]]),
        ("a,b,c\n", np.empty((0, 3))),
        ("", np.empty((0, 0))),
    ],
)
def test_layouts(read, text, expected):
    assert np.array_equal(read(text), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.5,oops\n1,2\n3,4\n", "line 1, column 2.*'oops'"),
        ("oops,1.5\n1,2\n3,4\n", "line 1, column 1.*'oops'"),
        ("1,2\n\nnan,nan\n", "line 3, column 1.*'nan'"),
        ("1,2\n3\n", "line 2, column 2"),
        ("1,2\n" * 100 + "1,2,3\n", "line 101: more cells"),
        ("1,2\n" * 100 + "1,2,3,4,5\n", "line 101: more cells"),
        ("some words\nand more\n", "no number"),
    ],
    ids=range(7),
)
def test_a_bad_cell_is_an_error_that_says_where(read, text, message):
    with pytest.raises(InputError, match=f"atoms.csv.*{message}"):
        read(text)


def test_ambiguity_names_the_option_that_settles_it(read):
    with pytest.raises(InputError, match="--decimal"):
        read("1,234;5\n")
    assert read("1,234;5\n", decimal=",").iloc[0, 0] == 1.234
    assert read("1,234;5\n", decimal=".").iloc[0, 0] == 1234
    with pytest.raises(InputError, match="--header"):
        read("0,1\n0.5,1.5\n")
    assert len(read("0,1\n0.5,1.5\n", header=True)) == 1
    assert len(read("0,1\n0.5,1.5\n", header=False)) == 2


def test_one_column_with_decimal_commas_is_not_split_in_silence(read):
    with pytest.raises(InputError, match=r"atoms.csv.*--decimal"):
        read("x\n1,5\n-2,25\n")
    for text in ("x\n1,5\n-2,25\n3\n", "1,5\n-2,25\n3\n"):
        assert np.array_equal(read(text, decimal=","), [[1.5], [-2.25], [3]])
    assert np.array_equal(read("Title\n1,5\n-2,25\n", decimal="."), [[1, 5], [-2, 25]])
    assert np.array_equal(read("x,y\n1,5\n", decimal=","), [[1, 5]])


def test_lines_without_numbers_are_dropped_aloud(read):
    with pytest.warns(UserWarning, match=r"dropped 2 line.*first line 2"):
        found = read("a,b\nm,m\n1,2\nthe end\n")
    assert found.to_dict("list") == {"a": [1], "b": [2]}


@given(st.binary(max_size=40) | st.text('0123456789.,;-e"\t\n\r\0 x', max_size=40))
def test_any_content_is_read_soundly_or_refused_clearly(read, content):
    with warnings.catch_warnings(action="ignore", category=UserWarning), suppress(InputError):
        assert np.isfinite(read(content).to_numpy(dtype=float)).all()


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("# a b\n1.5 2.5\n9 -4\n", id="numpy.savetxt"),
        pytest.param("# a,b\n1.5,2.5\n9,-4\n", id="numpy.savetxt with commas"),
        pytest.param('"a" "b"\n"1" 1.5 2.5\n"2" 9 -4\n', id="R's write.table"),
    ],
)
def test_headers_as_other_tools_write_them(text, tmp_path):
    (tmp_path / "table.txt").write_text(text)
    assert read_numbers(tmp_path / "table.txt").to_dict("list") == {"a": [1.5, 9], "b": [2.5, -4]}
