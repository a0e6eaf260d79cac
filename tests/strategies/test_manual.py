import re
from pathlib import Path


def test_the_flower_pages_code_runs(caplog):
    page = (Path(__file__).parents[2] / "docs/flower.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})  # the blocks assert their own results
    assert "left out" not in caplog.text
