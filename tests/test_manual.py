"""The README's and the manual's code runs as printed."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]


def run(page):
    """Run the page's Python blocks in order, and return their variables."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)
    assert blocks
    variables = {}
    for block in blocks:
        exec(compile(block, page, "exec"), variables)
    return variables


@pytest.fixture(autouse=True)
def _scratch_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def test_the_readme_recovers_its_atoms():
    variables = run("README.md")
    atoms = torch.from_numpy(variables["result"].arrays["atoms"].numpy())
    assert len(atoms) == 8
    assert torch.cdist(variables["truth"], atoms).amin(1).max() < 0.3


def test_the_page_on_matching():
    assert run("docs/matching.md")["fusion"].converged
