"""Masked sums: exact totals, whoever drops out, and nothing else."""

import math
import stat
from fractions import Fraction

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from tests.privacy.wire import TOTAL, Wire, adding
from torch_spahm import InputError, Policy, PolicyError, run_rounds
from torch_spahm._rounds.masks import ring
from torch_spahm._rounds.masks.roster import CARD, ROSTER, SHARES, Card, Roster
from torch_spahm._rounds.tally import fingerprint, read_tally, tally
from torch_spahm._rounds.way_out import answer, assist, greet
from torch_spahm.aggregation import Program, Shared, Site

OPENING = "query.spahm_open"


def draw(seed, sites):
    random = np.random.default_rng(seed)
    return random.choice([-1, 1], (sites, 30)) * 10 ** random.uniform(-6, 6, (sites, 30))


def assert_total(got, values):
    np.testing.assert_allclose(got, [*map(math.fsum, np.transpose(values))], rtol=4e-16)


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=6))
def test_the_ring_adds_as_whole_numbers_do(values):
    total = np.zeros((2, 1), np.uint64)
    for value in values:
        ring.add(total, ring.encode(np.array([value])))
    exact = sum(round(Fraction(value) * 2**72) for value in values)
    assert int(total[0, 0]) + (int(total[1, 0]) << 64) == exact % 2**128
    assert ring.decode(total)[0] == pytest.approx(exact / 2**72, rel=4e-16, abs=0)


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(2, 14))
def test_a_masked_total_is_the_exact_one_in_any_order(seed, count):
    values = draw(seed, count)
    first, second = (
        run_rounds(Program(TOTAL), [Site(TOTAL, own) for own in order])["sum"]
        for order in (values, np.random.default_rng(seed).permutation(values))
    )
    assert first.tolist() == second.tolist()
    assert_total(first, values)


@settings(max_examples=25)
@given(st.integers(0, 999), st.lists(st.sampled_from("..gto"), min_size=2, max_size=14))
def test_any_drop_out_gives_the_total_of_the_rest_or_none(seed, fates):
    """A site stays, or vanishes before its greeting, its sums, or the opening."""
    lost = {
        ".": (),
        "o": [OPENING],
        "t": [OPENING, "train"],
        "g": [OPENING, "train", "query.spahm_greet"],
    }
    values, kept = draw(seed, len(fates)), [j for j, fate in enumerate(fates) if fate in ".o"]
    try:
        _, result = adding(values, lambda j, kind, _: kind in lost[fates[j]], max_retries=0)
    except InputError:
        assert len(kept) < 2 or fates.count("o") - 1 >= min(len(kept) - 1, 10) / 2
    else:
        assert_total(result["sum"].numpy(), values[kept])
        assert result.clients == [*map(str, kept)]


def test_two_runs_replies_are_unrelated_to_each_other_and_to_the_sums():
    sent = [dict(adding(np.zeros((3, 4000)))[0].arrays(0))["sum"] for _ in range(2)]
    for words in (*sent, sent[0] ^ sent[1]):
        bits = np.unpackbits(words.view(np.uint8).reshape(2, -1, 8), axis=2)
        assert abs(bits.mean(1) - 0.5).max() < 0.06  # 7 standard errors


def test_a_late_reply_cannot_be_subtracted():
    """The server has all the first replies after all, and the total without site 2."""
    values = draw(0, 3)
    wire, result = adding(values, lambda j, kind, _: (j, kind) == (2, "train"), max_retries=0)
    assert_total(result["sum"].numpy(), values[:2])
    late = np.zeros((2, 30), np.uint64)
    for site in range(3):
        ring.add(late, next(v for k, v in wire.arrays(site) if k == "sum").view(np.uint64))
    configs = (r.content["config"] for replies in wire.heard for r in replies)
    for seed in [config["spahm-seed"] for config in configs if "spahm-seed" in config]:
        ring.subtract(late, next(ring.streams([seed], 30)))
    assert abs(ring.decode(late) - values.sum(0)).min() > 1e8


class Server:
    """Drives sites by hand, as a server that does not follow the protocol would."""

    def __init__(self, policies):
        self.sites = [Site(TOTAL, np.ones(2), policy=policy) for policy in policies]
        self.vaults = [{} for _ in policies]
        pairs = zip(self.sites, self.vaults, strict=True)
        self.cards = [Card.read(greet(s, Shared({}, {}), v)[CARD]) for s, v in pairs]

    def ask(self, site, cards):
        self.roster = Roster(subject="", server_round=1, cards=sorted(cards, key=lambda c: c.key))
        shared = Shared({}, {ROSTER: self.roster.write()})
        return answer(self.sites[site], "total", shared, self.vaults[site])[1]


def test_a_site_helps_to_open_totals_over_one_set_of_sites_only():
    server = Server([None] * 3)
    sealed = [server.ask(site, server.cards[:2])[SHARES] for site in range(2)]
    assist("open", {ROSTER: server.roster.write(), SHARES: sealed[1]}, server.vaults[0])
    with pytest.raises(PolicyError, match="over other sites"):
        server.ask(0, server.cards)


def test_a_site_refuses_to_sum_without_masks():
    with pytest.raises(PolicyError, match="without masks"):
        answer(Site(TOTAL, np.ones(2)), "total", Shared({}, {}), {})


def test_pinned_sites_mask_with_each_other_and_with_no_stranger(tmp_path):
    keys = [Ed25519PrivateKey.generate() for _ in range(3)]
    for j, key in enumerate(keys):
        text = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.OpenSSH, pem.NoEncryption())
        (tmp_path / str(j)).write_bytes(text)
    public = (
        k.public_key().public_bytes(pem.Encoding.OpenSSH, pem.PublicFormat.OpenSSH)
        for k in keys[:2]
    )
    (tmp_path / "peers").write_bytes(b"# our sites\r\n" + b" name\r\n".join(public))
    policies = [Policy(identity=tmp_path / str(j), peers=tmp_path / "peers") for j in range(3)]
    assert adding(np.ones((2, 1)), policies=policies[:2])[1]["sum"].numpy() == 2
    server = Server(policies)
    own, friend, stranger = server.cards
    for others in ([stranger], [friend.model_copy(update={"key": stranger.key})], []):
        with pytest.raises(PolicyError, match="signed by a key in this site's peers"):
            server.ask(0, [own, *others])


@pytest.mark.parametrize("value", [np.nan, 1e17])
def test_a_site_checks_its_sums_before_it_masks_them(value):
    wire, result = adding([[1.0], [2.0], [value]], max_retries=0)
    assert (result["sum"].numpy(), result.lost, wire.arrays(2)) == (3, ["2"], [])


def test_an_open_site_is_masked_beside_one_that_needs_it():
    wire, result = adding(np.ones((2, 3)), policies=[Policy.open(), None])
    assert dict(wire.arrays(0))["sum"].dtype == np.int64
    assert result["sum"].numpy().tolist() == [2] * 3


def test_a_server_that_stops_while_opening_resumes_with_the_same_sites_or_none(tmp_path):
    def stop(site, kind, server_round):
        if kind == OPENING:
            raise KeyboardInterrupt

    values, file = draw(0, 3), tmp_path / "run/checkpoint.safetensors"
    with pytest.raises(KeyboardInterrupt):
        adding(values, stop, checkpoint_dir=file.parent)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    assert load_file(file) == {}
    wire = Wire([Site(TOTAL, own) for own in values[:2]])
    with pytest.raises(InputError, match="no result"):
        wire.run(Program(TOTAL), checkpoint_dir=file.parent)
    assert OPENING not in {reply.metadata.message_type for reply in wire.heard[0]}


@given(st.dictionaries(st.text(), st.integers(1, 9), max_size=60))
def test_a_tally_gives_back_each_labels_count(counts):
    rows = {fingerprint(label, b"salt"): count for label, count in counts.items()}
    total = sum(tally({mark: (1, j) for mark, n in rows.items() if n >= j}) for j in range(1, 10))
    assert read_tally(total) == {mark: (n, n * (n + 1) // 2) for mark, n in rows.items()}


def test_a_site_whose_partner_never_greets_is_asked_for_nothing():
    sites = [Site(TOTAL, own, num_rows=9) for own in draw(0, 2)]
    wire = Wire(sites, lambda site, kind, server_round: site == 1)
    with pytest.raises(InputError, match="no result"):
        wire.run(Program(TOTAL))
    assert wire.heard[0]
    assert not wire.arrays(0)


@pytest.mark.parametrize(("rows", "rule"), [([None], "masks"), ([1, 0], "min_rows")])
def test_an_empty_site_or_an_unknown_size_hides_no_row(rows, rule):
    with pytest.raises(PolicyError, match=rule):
        run_rounds(Program(TOTAL), [Site(TOTAL, np.ones(2), num_rows=count) for count in rows])
