"""What the sites and the server tell each other to set up masks."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from torch_spahm.errors import InputError

Notes = Mapping[str, Any]
"""Bytes, or lists of them, by name. They travel in a message's config, beside its arrays."""

GREET, DEAL, OPEN = "spahm_greet", "spahm_deal", "spahm_open"  # queries, and keys of a config
CARD, ROSTER, SALT = "spahm-card", "spahm-roster", "spahm-salt"
SEED, SHARES = "spahm-seed", "spahm-shares"
COUNT = "masks/count"
"""An array to which each site adds 1, so that masks that did not cancel show."""


class _Message(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    @classmethod
    def read(cls, text: Any) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise InputError(f"expected a {cls.__name__}: {error.errors()[0]['msg']}") from error

    def write(self) -> bytes:
        return self.model_dump_json().encode()


class Card(_Message, frozen=True):
    """A site's key for one run, its rows if it can count them, and any signature."""

    key: Annotated[bytes, Field(min_length=32, max_length=32)]
    rows: NonNegativeInt | None
    needs_masks: bool
    signer: Annotated[bytes, Field(max_length=32)] = b""
    signature: Annotated[bytes, Field(max_length=64)] = b""

    @property
    def claim(self) -> bytes:
        return b"torch-spahm card " + self.key + str(self.rows).encode()


class Roster(_Message, frozen=True):
    """The sites of one total, in the order of their keys."""

    subject: str
    server_round: int
    cards: list[Card]
    is_complete: bool = False  # whether every site is every other's neighbour

    @cached_property
    def rows(self) -> int | None:
        counts = [card.rows for card in self.cards]
        return None if None in counts else sum(filter(None, counts))

    def neighbours(self, place: int) -> list[int]:
        """Return the places within log₂ n + 1 of this one, round a ring: all, up to 11 sites."""
        count = len(self.cards)
        reach = count if self.is_complete else math.ceil(math.log2(count)) + 1
        return sorted({(place + step) % count for step in range(-reach, reach + 1)} - {place})

    @property
    def threshold(self) -> int:
        """How many neighbours' shares give a site's own seed: over half, or over two thirds."""
        if self.is_complete:
            return min(2 * len(self.cards) // 3 + 1, len(self.cards) - 1)
        return len(self.neighbours(0)) // 2 + 1
