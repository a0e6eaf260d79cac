"""A site's readable list of what it sent, for its data steward."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import torch
from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm._columns import NAMES
from torch_spahm._rounds.client import ROUND, Shared
from torch_spahm._rounds.masks.roster import CARD, Notes
from torch_spahm.errors import PolicyError

_LONGEST_TEXT = 20_000


def add(stage: str, shared: Shared, arrays: Arrays, among: int, notes: Notes) -> None:
    """List a reply. Unless `among` is 1, its numbers were masked among that many sites."""
    if shared.policy.record is None:
        return
    size = sum(16 * v.numel() if among > 1 and k != NAMES else v.nbytes for k, v in arrays.items())
    how = f"masked among {among} sites" if among > 1 else "unmasked"
    lines = [f"{name}: {_describe(value)}" for name, value in arrays.items()]
    lines += ["a public key for masks, and this site's number of rows"] * (CARD in notes)
    _write(stage, shared, f"sent {size:,} bytes, {how}", lines)


@contextmanager
def refusals(stage: str, shared: Shared) -> Iterator[None]:
    try:
        yield
    except PolicyError as error:
        if shared.policy.record is not None:
            _write(stage, shared, f"refused, and told the server only {error.rule!r}", [str(error)])
        raise


def _describe(value: Tensor) -> str:
    if value.dtype in (torch.uint8, torch.int8) and value.ndim == 1:
        text = value[:_LONGEST_TEXT].numpy(force=True).tobytes().decode(errors="replace")
        return "the text " + text.replace('\\"', '"') + " ..." * (len(value) > _LONGEST_TEXT)
    return f"{' × '.join(map(str, value.shape)) or 1} number{'s' * (value.numel() != 1)}"


def _write(stage: str, shared: Shared, outcome: str, lines: list[str]) -> None:
    now = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    lines = [*lines, *(f"POLICY: {change}" for change in shared.changes)]
    entry = [f"{now}, round {shared.config.get(ROUND)}, {stage}: {outcome}"]
    entry += [f"    {line}" for line in lines]
    path = Path(shared.policy.record or "").expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        for line in entry:  # the server chooses some of this text, which must not forge a line
            print("".join(char if char.isprintable() else " " for char in line), file=file)
