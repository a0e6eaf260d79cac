"""NOAA's yearly archives, fetched once into a cache. The only code that opens a connection."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import pooch
import requests

from torch_spahm._storage import PathLike, atomic_path
from torch_spahm.datasets import _files
from torch_spahm.errors import FormatError, InputError

NOAA_ARCHIVE = "https://www.ncei.noaa.gov/data/global-summary-of-the-day/archive"

_YEARS = range(1929, 2026)
_TIMEOUT_SECONDS = 60
_FIRST_PAUSE_SECONDS = 1.0
_WORTH_RETRYING = {408, 429}

Progress = Callable[[str, int, int | None], object]


def download_gsod(
    years: int | Iterable[int],
    *,
    cache: PathLike | None = None,
    base_url: str = NOAA_ARCHIVE,
    retries: int = 3,
    progress: Progress | None = None,
) -> list[Path]:
    """Return the path of each year's archive, for `read_gsod`, fetching those not yet cached.

    An archive (about 100 MB) enters the cache only once it has been read through to its checksum.

    Args:
        years: From 1929 to 2025, when GSOD ended.
        cache: A folder. By default, ``torch-spahm/gsod`` in the user's cache folder.
        base_url: The address under which the files ``YYYY.tar.gz`` lie.
        retries: Further attempts at each file, after pauses that double.
        progress: Called with a file's name, the bytes received, and its size if that is known.

    Raises:
        ConnectionError: If a year cannot be had. The years before it stay cached.
    """
    wanted = list(years) if isinstance(years, Iterable) and not isinstance(years, str) else [years]
    if not wanted or not set(wanted) <= set(_YEARS):
        got = next((repr(year) for year in wanted if year not in _YEARS), "none")
        raise InputError(f"Expected years from {_YEARS[0]} to {_YEARS[-1]}, got {got}.")
    if not base_url.lower().startswith(("http://", "https://")):
        raise InputError(f"Expected an address that starts with http(s)://, got {base_url!r}.")
    if retries < 0:
        raise InputError(f"Expected 0 or more retries, got {retries}.")
    folder = pooch.os_cache("torch-spahm") / "gsod" if cache is None else Path(cache).expanduser()
    if folder.is_file():
        raise InputError(f"Expected a folder as the cache, got the file {folder}.")
    targets = [folder / f"{year}.tar.gz" for year in _YEARS if year in wanted]
    for target in targets:
        if not target.exists():
            _fetch_with_retries(f"{base_url.rstrip('/')}/{target.name}", target, retries, progress)
    return targets


def _fetch_with_retries(url: str, target: Path, retries: int, progress: Progress | None) -> None:
    for attempt in range(retries + 1):
        try:
            return _fetch(url, target, progress)
        except (requests.RequestException, FormatError) as error:
            response = getattr(error, "response", None)
            status = 0 if response is None else response.status_code
            if attempt == retries or (400 <= status < 500 and status not in _WORTH_RETRYING):
                raise ConnectionError(
                    f"Could not download {url} in {attempt + 1} attempt(s): {_cause(error)} "
                    f"You can fetch it another way and save it as {target}."
                ) from error
        time.sleep(_FIRST_PAUSE_SECONDS * 2**attempt)
    return None


def _fetch(url: str, target: Path, progress: Progress | None) -> None:
    # Not `pooch.retrieve`: NOAA publishes no hashes, and that would cache a file before its check.
    with atomic_path(target) as scratch:
        bar = _ProgressBar(scratch, target.name, progress) if progress else False
        pooch.HTTPDownloader(bar, 1 << 16, timeout=_TIMEOUT_SECONDS)(url, scratch, None)
        _check_archive(scratch)


@dataclass
class _ProgressBar:
    """What pooch expects of one. It counts whole chunks, so the bytes are read off the file."""

    file: Path
    name: str
    progress: Progress
    total: int = 0
    received: int = 0

    def update(self, _: int = 0) -> None:
        if (size := self.file.stat().st_size) > self.received:
            self.received = size
            self.progress(self.name, size, self.total or None)

    reset = close = update


def _check_archive(path: Path) -> None:
    with path.open("rb") as packed, _files.reporting_damage("what arrived"):
        file = _files.decompressed(packed)
        members = _files.tar_members(file) if _files.is_tar(file) else ()
        if not sum(content.read(16).startswith(b'"STATION"') for _, content in members):
            raise FormatError("what arrived is not an archive of GSOD files.")


def _cause(error: Exception) -> str:
    if isinstance(error, FormatError):
        return str(error)
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code} {error.response.reason}."
    return f"the connection failed ({type(error).__name__})."
