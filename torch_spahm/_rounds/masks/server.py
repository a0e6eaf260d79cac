"""The server's half of a masked sum. None of it is saved, as the keys last for one run."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from Crypto.Protocol.SecretSharing import Shamir

from torch_spahm._arrays import Arrays
from torch_spahm._columns import NAMES, read_names, write_names
from torch_spahm._rounds.masks import ring
from torch_spahm._rounds.masks.roster import (
    CARD,
    COUNT,
    DEAL,
    GREET,
    OPEN,
    ROSTER,
    SALT,
    SEED,
    SHARES,
    Card,
    Notes,
    Roster,
)
from torch_spahm._rounds.stages import Sum
from torch_spahm._rounds.state import ClientId, Upload
from torch_spahm.errors import InputError

Ask = Callable[[str, Mapping[ClientId, Notes]], Mapping[ClientId, Notes]]
"""Sends each client a query of this name with its notes, and returns those of all that answer."""


class Masks:
    """The sites' cards, and the roster of the total that is being taken.

    Attributes:
        clients: Those on the roster, in its order.
        dropped: By subject, those that have failed a roster, and are on no further one.
    """

    def __init__(self) -> None:
        self.clients: list[ClientId] = []
        self.dropped: dict[str, set[ClientId]] = defaultdict(set)
        self._cards: dict[ClientId, Card | None] = {}
        self._doubted: set[ClientId] = set()
        self._roster = Roster(subject="", server_round=0, cards=[])
        self._text = b""
        self._salts: list[bytes] = []

    @property
    def masked(self) -> list[ClientId]:
        """The clients whose replies are masked. A site that is alone has nobody to mask with."""
        return self.clients if len(self.clients) > 1 else []

    def hear(self, client: ClientId, notes: Notes) -> None:
        """Keep the card in a reply. A client that never sends one adds its sums unmasked."""
        self._cards.setdefault(client, None)
        self._doubted.discard(client)
        if CARD in notes:
            with suppress(InputError):
                self._cards[client] = Card.read(notes[CARD])

    def exposed(self, clients: Collection[ClientId], min_replies: int) -> set[ClientId]:
        """Return a site that would send its sums unmasked, for a total that cannot be taken."""
        is_futile = len(self._cards.keys() & clients) < min_replies
        return {*self.clients} - {*self.masked} if is_futile else set()

    def doubt(self, clients: Collection[ClientId]) -> None:
        """Ask these for their cards again. A node that has restarted has another."""
        self._doubted.update(clients)

    def greet(self, clients: Collection[ClientId], ask: Ask) -> None:
        if strangers := [
            client for client in clients if client not in self._cards or client in self._doubted
        ]:
            for client, notes in ask(GREET, {client: {} for client in strangers}).items():
                self.hear(client, notes)

    def draw(
        self, stage: Sum, server_round: int, clients: Collection[ClientId], resumes: bool, ask: Ask
    ) -> bool:
        """Draw up a roster, unless the round `resumes` one that still holds. Say if it is new."""
        cards = {client: card for client in clients if (card := self._cards.get(client))}
        if not (stage.sensitivity or any(card.needs_masks for card in cards.values())):
            cards = {}
        held = dict(zip(self.clients, self._roster.cards, strict=True))
        # Two noised replies under one roster could both be opened, and averaged.
        if resumes and not stage.sensitivity and cards.items() <= held.items():
            return False
        self.clients = sorted(cards, key=lambda client: cards[client].key)
        listed = [cards[client] for client in self.clients]
        self._roster = Roster(
            subject=stage.subject,
            server_round=server_round,
            cards=listed,
            is_complete=stage.sensitivity is not None,
        )
        self._text = self._roster.write()
        self._salts = self._deal(ask) if stage.salted else []
        return True

    def notes_for(self, client: ClientId) -> Notes:
        if client not in self.clients:
            return {}
        salt = {SALT: self._salts[self.clients.index(client)]} if self._salts else {}
        return {ROSTER: self._text, **salt}

    def shapes_of(self, upload: Upload) -> Arrays:
        """Check a masked reply, and return arrays of the shapes that it hides."""
        hidden = {name: value for name, value in upload.arrays.items() if name != NAMES}
        is_masked = all(v.dtype == torch.int64 and v.shape[:1] == (2,) for v in hidden.values())
        if not (is_masked and COUNT in hidden and self._are_shares(upload.notes.get(SHARES))):
            raise InputError("expected masked sums, with a sealed share for each neighbour")
        return {name: value[0] for name, value in hidden.items() if name != COUNT}

    def open(self, uploads: Mapping[ClientId, Upload], ask: Ask) -> Arrays:
        """Return the total of a reply from each client on the roster."""
        replies = [uploads[client].arrays for client in self.clients]
        names = [*sorted(replies[0].keys() - {NAMES, COUNT}), COUNT]
        sizes = [replies[0][name][0].numel() for name in names]
        total = np.zeros((2, sum(sizes)), np.uint64)
        masks = ring.streams(self._seeds(uploads, ask), sum(sizes))
        for reply, mask in zip(replies, masks, strict=True):
            words = torch.cat([reply[name].reshape(2, -1) for name in names], 1)
            ring.add(total, words.numpy().view(np.uint64))
            ring.subtract(total, mask)
        *parts, count = torch.from_numpy(ring.decode(total)).split(sizes)
        if count != len(replies):
            raise InputError("The masks did not cancel, so some site's reply or seed is faulty.")
        opened = {k: v.reshape(replies[0][k].shape[1:]) for k, v in zip(names, parts, strict=False)}
        return opened | write_names(read_names(*replies))

    def _seeds(self, uploads: Mapping[ClientId, Upload], ask: Ask) -> list[bytes]:
        near = [self._roster.neighbours(place) for place in range(len(self.clients))]
        sealed = [uploads[client].notes[SHARES] for client in self.clients]
        asked = {
            client: {ROSTER: self._text, SHARES: [sealed[n][near[n].index(at)] for n in near[at]]}
            for at, client in enumerate(self.clients)
        }
        answers = {
            self.clients.index(client): notes
            for client, notes in ask(OPEN, asked).items()
            if self._are_shares(notes.get(SHARES), 16) and _is_bytes(notes.get(SEED), 16)
        }
        seeds = []
        for at, client in enumerate(self.clients):
            shares = [
                (number, answers[n][SHARES][near[n].index(at)])
                for number, n in enumerate(near[at], 1)
                if n in answers
            ][: self._roster.threshold]
            if at not in answers and len(shares) < self._roster.threshold:
                raise InputError(
                    f"The total cannot be opened: {client} and too many neighbours have gone."
                )
            seeds.append(answers[at][SEED] if at in answers else Shamir.combine(shares, False))
        return seeds

    def _deal(self, ask: Ask) -> list[bytes]:
        for place, dealer in enumerate(self.masked):
            salts = ask(DEAL, {dealer: {ROSTER: self._text}}).get(dealer, {}).get(SALT)
            if _are_bytes(salts, len(self.clients)):
                return [place.to_bytes(4) + salt for salt in salts]  # type: ignore[union-attr]
        return []

    def _are_shares(self, shares: Any, size: int | None = None) -> bool:
        return _are_bytes(shares, len(self._roster.neighbours(0)), size)


def _are_bytes(values: Any, count: int, size: int | None = None) -> bool:
    is_list = isinstance(values, list) and len(values) == count
    return is_list and all(_is_bytes(value, size) for value in values)


def _is_bytes(value: Any, size: int | None) -> bool:
    return isinstance(value, bytes) and size in (None, len(value))
