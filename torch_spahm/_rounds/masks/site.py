"""A site's half of a masked sum."""

import hashlib
import os
import struct
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidSignature, InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from torch_spahm._arrays import Arrays, as_numpy
from torch_spahm._atomic import PathLike
from torch_spahm._rounds.masks import ring
from torch_spahm._rounds.masks.roster import CARD, COUNT, ROSTER, SEED, SHARES, Card, Notes, Roster
from torch_spahm._rounds.policy import Policy
from torch_spahm.errors import InputError, PolicyError

Vault = MutableMapping[str, Any]
"""A site's secrets for one run, as bytes by name. They never leave it."""

_NONCE = 12


def introduce(vault: Vault, policy: Policy, rows: int | None) -> bytes:
    """Return this site's card."""
    vault.setdefault("key", os.urandom(32))
    key = X25519PrivateKey.from_private_bytes(vault["key"]).public_key().public_bytes_raw()
    card = Card(key=key, rows=rows, needs_masks=policy.masks)
    if policy.identity is not None:
        identity = _read_identity(policy.identity)
        signer, signature = identity.public_key().public_bytes_raw(), identity.sign(card.claim)
        card = card.model_copy(update={"signer": signer, "signature": signature})
    vault[CARD] = card.write()
    vault["peers"] = [] if policy.peers is None else _read_peers(policy.peers)
    return vault[CARD]


class Member:
    """This site on a roster, which it has checked."""

    def __init__(self, vault: Vault, text: bytes) -> None:
        self._vault, self._text, self.roster = vault, text, Roster.read(text)
        cards = self.roster.cards
        if CARD not in vault or (own := Card.read(vault[CARD])) not in cards:
            raise InputError("Expected this site's card on the server's roster, but it is not.")
        keys = [card.key for card in cards]
        if keys != sorted(set(keys)):
            raise InputError("Expected a roster with each key once, in order.")
        self._place, self._digest = keys.index(own.key), hashlib.sha256(text).digest()
        self._secrets = dict[bytes, bytes](struct.iter_unpack("32s32s", vault.get("pairs", b"")))
        if vault["peers"]:
            _require_pinned(cards, {*vault["peers"], own.signer})

    def mask(self, sums: Arrays, subject: str, request: bytes) -> tuple[Arrays, Notes]:
        """Return each array as (2, *shape) int64, with the sealed shares of this site's seed.

        The masks cancel only among sites that were sent the same roster and `request`.
        """
        self._require_same_sites(subject)
        arrays = {name: as_numpy(sums[name], name) for name in sorted(sums)} | {COUNT: np.ones(())}
        for name, values in arrays.items():
            if not np.abs(values).max(initial=0) < (most := ring.LARGEST / len(self.roster.cards)):
                raise InputError(
                    f"{name}: expected finite sums within ±{most:.1e}, which masks can hold. "
                    "Divide them by a scale that all the sites share."
                )
        words = ring.encode(np.concatenate([a.ravel() for a in arrays.values()], dtype=np.float64))
        seed, neighbours = os.urandom(16), self.roster.neighbours(self._place)
        keys = {self._place: seed} | {to: self._key(to, b"mask" + request) for to in neighbours}
        for other, mask in zip(keys, ring.streams(keys.values(), words.shape[1]), strict=True):
            (ring.add if other >= self._place else ring.subtract)(words, mask)
        shares = Shamir.split(self.roster.threshold, len(neighbours), seed, False)
        sealed = [self._seal(to, SHARES, s) for to, (_, s) in zip(neighbours, shares, strict=True)]
        self._vault.update({ROSTER: self._text, SEED: seed, "subject": subject.encode()})
        parts = torch.from_numpy(words.view(np.int64)).split([a.size for a in arrays.values()], 1)
        shaped = (part.reshape(2, *a.shape) for part, a in zip(parts, arrays.values(), strict=True))
        return dict(zip(arrays, shaped, strict=True)), {SHARES: sealed}

    def open(self, sealed: list[bytes]) -> Notes:
        """Give up this site's seed and its neighbours' shares, for the last sum that it masked."""
        if self._vault.get(ROSTER) != self._text:
            raise InputError("Expected to open the last total that this site was in, got another.")
        pairs = zip(self.roster.neighbours(self._place), sealed, strict=True)
        shares = [self._unseal(other, SHARES, each) for other, each in pairs]
        self._vault[f"sites/{self._vault['subject'].decode()}"] = self._sites
        if "unopened" in self._vault:  # a noised total, whose request is never answered again
            self._vault["opened"] = [*self._vault.get("opened", ()), self._vault.pop("unopened")[0]]
        return {SEED: self._vault[SEED], SHARES: shares}

    def deal(self) -> list[bytes]:
        """Seal one new secret for every site on the roster."""
        salt = os.urandom(16)
        return [self._seal(to, "salt", salt) for to in range(len(self.roster.cards))]

    def read_salt(self, dealt: bytes) -> bytes:
        return self._unseal(int.from_bytes(dealt[:4]), "salt", dealt[4:])

    @property
    def _sites(self) -> bytes:
        """Who is on the roster. A node that restarts has a new key, so only signers count."""
        listed = sorted(card.signer for card in self.roster.cards)
        return hashlib.sha256(repr(listed).encode()).digest()

    def _require_same_sites(self, subject: str) -> None:
        if self._vault.get(f"sites/{subject}", self._sites) != self._sites:
            raise PolicyError(
                f"The server has a total of {subject!r} over other sites, and the difference would "
                "show a site's share. Start a new run."
            )

    def _key(self, other: int, purpose: bytes) -> bytes:
        theirs = self.roster.cards[other].key
        if theirs not in self._secrets:  # an exchange costs as much as all the rest of a small sum
            own = X25519PrivateKey.from_private_bytes(self._vault["key"])
            self._secrets[theirs] = own.exchange(X25519PublicKey.from_public_bytes(theirs))
            self._vault["pairs"] = b"".join(map(b"".join, self._secrets.items()))
        return HKDF(hashes.SHA256(), 32, None, self._digest + purpose).derive(self._secrets[theirs])

    def _seal(self, to: int, purpose: str, secret: bytes) -> bytes:
        nonce, cipher = os.urandom(_NONCE), AESGCM(self._key(to, purpose.encode()))
        return nonce + cipher.encrypt(nonce, secret, to.to_bytes(4))

    def _unseal(self, sender: int, purpose: str, sealed: bytes) -> bytes:
        cipher = AESGCM(self._key(sender, purpose.encode()))
        try:
            return cipher.decrypt(sealed[:_NONCE], sealed[_NONCE:], self._place.to_bytes(4))
        except (InvalidTag, ValueError) as error:
            raise InputError("Expected a secret that another site sealed for this one.") from error


def _require_pinned(cards: list[Card], pinned: set[bytes]) -> None:
    signers = {card.signer for card in cards}
    try:
        if len(cards) == len(signers) > 1 and signers <= pinned:
            for card in cards:
                Ed25519PublicKey.from_public_bytes(card.signer).verify(card.signature, card.claim)
            return
    except InvalidSignature:
        pass
    raise PolicyError(
        "Expected a roster of two or more sites, each signed by a key in this site's peers. Add "
        "any new site's public key to that file.",
        rule="peers",
    )


def _read_identity(path: PathLike) -> Ed25519PrivateKey:
    try:
        key = serialization.load_ssh_private_key(Path(path).expanduser().read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"identity: expected {path} as `ssh-keygen -t ed25519 -N ''` writes it.")
    return key


def _read_peers(path: PathLike) -> list[bytes]:
    lines = map(bytes.strip, Path(path).expanduser().read_bytes().splitlines())
    try:
        keys = [serialization.load_ssh_public_key(k) for k in lines if k and k[:1] != b"#"]
    except (ValueError, UnsupportedAlgorithm):
        keys = []
    found = [key.public_bytes_raw() for key in keys if isinstance(key, Ed25519PublicKey)]
    if not found or len(found) < len(keys):
        raise InputError(f"peers: expected one ssh-ed25519 public key on each line of {path}.")
    return found
