"""Every Python snippet of the README and the manual runs as printed, a page's in order.

A snippet that cannot run here begins with the comment ``# Not run by the tests: <why>``. A page
may have a function in `GIVEN`, for what it takes its reader to have, and one in `OUTCOMES`.
"""

import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.feature_extraction.text import CountVectorizer

from tests.datasets import files
from tests.datasets.server import serving
from tests.hmm.chains import CORNERS, simulate
from tests.tables import sites
from tests.topics import shelf
from torch_spahm.datasets import download_gsod

ROOT = Path(__file__).parents[1]
FENCE = re.compile(r"^( *)(```+|~~~+) *py(?:thon)?3?\b.*\n((?s:.*?))^\1\2", re.M | re.I)
NOT_RUN = re.compile(r"\s*# Not run by the tests: \S")


def snippets(text):
    """Return the code to run, padded so that a traceback gives the page's own line numbers."""
    return [
        "\n" * text.count("\n", 0, found.start(3)) + textwrap.dedent(found[3])
        for found in FENCE.finditer(text)
        if not NOT_RUN.match(found[3])
    ]


PAGES = {
    path.relative_to(ROOT).as_posix(): code
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (code := snippets(path.read_text(encoding="utf-8")))
}


def sequences(request):
    hmmlearn = pytest.importorskip("hmmlearn.hmm")
    clients = [simulate(CORNERS, states=[j, j + 1], seed=j).sequences for j in range(2)]
    names = {"clients": clients, "sequences": clients[0], "sequence": clients[0][0]}
    for name, own in zip(("first", "second"), clients, strict=True):
        names[name] = hmmlearn.GaussianHMM(2, random_state=0).fit(np.concatenate(own))
        names[f"{name}_sequences"] = own
    return names


def books(request):
    shelf.write(Path("books"), Path("glove.6B.50d.txt"))
    texts = shelf.books()
    vectorizers = [CountVectorizer().fit(texts[j : j + 3]) for j in range(3)]
    models = [
        LatentDirichletAllocation(3, random_state=0).fit(vectorizer.transform(texts))
        for vectorizer in vectorizers
    ]
    return {"models": models, "vectorizers": vectorizers, "documents": texts}


def stand_in_for_noaa(request):
    server = serving((200, files.archive(files.access_files(files.weather())), {}))
    url, _ = server.__enter__()
    request.addfinalizer(lambda: server.__exit__(None, None, None))
    defaults = {**download_gsod.__kwdefaults__, "base_url": url, "cache": "cache"}
    request.getfixturevalue("monkeypatch").setattr(download_gsod, "__kwdefaults__", defaults)
    return {}


def shops(request):
    return {**sites.shops(), "new_rows": sites.shop(9, rows=3)}


def the_sites_share_their_curve(names):
    x = torch.linspace(0.5, 6.5, 13)[:, None]
    assert (names["fused"].predict(x).mean - x[:, 0].sin()).abs().max() < 0.15


def the_search_converges(names):
    assert names["fusion"].converged


def the_curve_is_recovered(names):
    x = names["x_new"]
    assert (names["fused"].predict(x).mean - x[:, 0].sin()).abs().max() < 0.1
    assert names["x_scaled"].dtype == x.dtype


GIVEN = {
    "docs/hidden-markov-models.md": sequences,
    "docs/noaa-data.md": stand_in_for_noaa,
    "docs/tables.md": shops,
    "docs/topics.md": books,
}
OUTCOMES = {
    "README.md": the_sites_share_their_curve,
    "docs/gaussian-processes.md": the_curve_is_recovered,
    "docs/matching.md": the_search_converges,
}


@pytest.mark.parametrize("page", sorted({*PAGES, *GIVEN, *OUTCOMES, "docs/flower.md"}))
def test_the_page_runs(page, request, tmp_path, monkeypatch, caplog):
    if any("ray.init(" in code for code in PAGES[page]):
        pytest.fail("Begin a snippet that joins a cluster with '# Not run by the tests: <why>'.")
    monkeypatch.chdir(tmp_path)
    names = GIVEN[page](request) if page in GIVEN else {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for code in PAGES[page]:
            exec(compile(code, ROOT / page, "exec"), names)
    assert "left out" not in caplog.text
    if page in OUTCOMES:
        OUTCOMES[page](names)


def test_only_a_marker_with_a_reason_keeps_python_from_running():
    page = (
        "```python\na\n```\n```sh\nb\n```\n- item\n\n  ```py title='c'\n  c\n  ```\n"
        "```python\n# Not run by the tests: it needs a cluster.\nd\n```\n"
        "```python\n# Not run by the tests:\ne\n```\n"
    )
    assert [code.split()[-1] for code in snippets(page)] == ["a", "c", "e"]
    assert snippets(page)[1].splitlines().index("c") == page.splitlines().index("  c")
