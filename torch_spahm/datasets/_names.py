"""Finding a table's columns by the names that a user gives."""

import difflib
import re
from collections.abc import Iterable

from torch_spahm.datasets._cells import name_key, tidy
from torch_spahm.errors import InputError

_SIGNS = re.compile(r"[%‰#+<>≤≥]|(?<=\w)-(?=$|[ )])")  # Cells % is not Cells #, nor CD4+ CD4-
_CURRENCIES = re.compile(r"[$€£¥]")


def resolve(wanted: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """Map wanted names to own ones: exactly, or else regardless of case and separators."""
    wanted, names = dict.fromkeys(wanted), dict.fromkeys(names)
    spare: dict[str, list[str]] = {}
    for name in names:
        if name not in wanted and name_key(name):
            spare.setdefault(name_key(name), []).append(name)
    found = {name: name for name in wanted if name in names}
    for name in wanted:
        alike = [own for own in spare.get(name_key(name), ()) if _signs_agree(name, own)]
        if name not in found and len(alike) == 1:
            found[name] = alike[0]
            spare[name_key(name)].remove(alike[0])
    return found


def require(wanted: str, names: Iterable[str], owner: str) -> str:
    """Return the own name of a column that must be there."""
    names = list(names)
    if wanted in (found := resolve([wanted], names)):
        return found[wanted]
    close = difflib.get_close_matches(wanted, names, 1)
    listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
    hint = f"Did you mean {close[0]!r}?" if close else f"It has {listed or 'none'}."
    raise InputError(f"{owner} has no column {wanted!r}. {hint}")


def _signs_agree(*names: str) -> bool:
    first, second = (_SIGNS.findall(tidy(name)) for name in names)
    currencies = {"".join(_CURRENCIES.findall(tidy(name))) for name in names} - {""}
    return first == second and len(currencies) < 2
