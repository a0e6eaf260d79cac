import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from tests.datasets.files import access_files, archive, weather
from tests.datasets.server import serving
from torch_spahm.datasets import _download, download_gsod, read_gsod
from torch_spahm.errors import InputError

YEAR = archive(access_files(weather()))
GOOD = (200, YEAR, {})
FAULTS = {
    "busy": (503, b"", {}),
    "cut off": (200, YEAR[:50], {"Content-Length": len(YEAR)}),
    "truncated": (200, YEAR[:-4], {}),
    "a web page": (200, b"<html>Moved</html>", {}),
    "another archive": (200, archive({"a.csv": "1,2"}), {}),
}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(_download, "_FIRST_PAUSE_SECONDS", 0)


def test_follows_redirects_reports_progress_and_caches(tmp_path):
    seen = []
    with serving((302, b"", {"Location": "/moved"}), GOOD) as (url, asked):
        for _ in range(2):
            paths = download_gsod(
                [2021], cache=tmp_path, base_url=url, progress=lambda *step: seen.append(step)
            )
    assert asked == ["/2021.tar.gz", "/moved"]
    assert seen == [("2021.tar.gz", len(YEAR), len(YEAR))]
    assert_frame_equal(read_gsod(paths), weather())


@pytest.mark.parametrize("is_sized", [True, False])
def test_progress_counts_the_bytes_that_arrived(tmp_path, is_sized):
    padding = np.random.default_rng(0).bytes(100_000).hex()
    year, seen = archive({**access_files(weather()), "padding.txt": padding}), []
    with serving((200, year, {} if is_sized else {"Content-Length": None})) as (url, _):
        download_gsod(2021, cache=tmp_path, base_url=url, progress=lambda *step: seen.append(step))
    total = len(year) if is_sized else None
    assert seen == [("2021.tar.gz", size, total) for size in (1 << 16, len(year))]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_retried_and_never_cached(tmp_path, fault):
    with serving(*[FAULTS[fault]] * 3, GOOD) as (url, _):
        with pytest.raises(ConnectionError, match=r"2021.tar.gz in 2 attempt"):
            download_gsod([2021], cache=tmp_path, base_url=url, retries=1)
        assert not list(tmp_path.iterdir())
        (path,) = download_gsod([2021], cache=tmp_path, base_url=url, retries=1)
    assert path.read_bytes() == YEAR


def test_a_missing_year_is_not_retried_and_earlier_ones_stay(tmp_path):
    with (
        serving(GOOD, (404, b"", {})) as (url, asked),
        pytest.raises(ConnectionError, match="404"),
    ):
        download_gsod([2021, 2022], cache=tmp_path, base_url=url)
    assert len(asked) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["2021.tar.gz"]


def test_ctrl_c_leaves_nothing(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with serving(GOOD) as (url, _), pytest.raises(KeyboardInterrupt):
        download_gsod([2021], cache=tmp_path, base_url=url, progress=interrupt)
    assert not list(tmp_path.iterdir())


def test_impossible_years_are_refused_before_any_request(tmp_path):
    with serving(GOOD) as (url, asked), pytest.raises(InputError, match="got 20222"):
        download_gsod([2021, 20222], cache=tmp_path, base_url=url)
    assert not asked


def test_one_year_needs_no_list_but_text_is_refused(tmp_path):
    with serving(GOOD) as (url, asked):
        for years in (2021, [2021.0]):
            assert download_gsod(years, cache=tmp_path, base_url=url) == [tmp_path / "2021.tar.gz"]
        with pytest.raises(InputError, match="got '2021'"):
            download_gsod("2021", cache=tmp_path, base_url=url)
    assert asked == ["/2021.tar.gz"]
