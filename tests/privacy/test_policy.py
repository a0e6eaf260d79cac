"""Under the default policy, no row can be read at the server's side of the wire."""

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

from tests.gp import models as m
from tests.hmm.chains import CORNERS, gaussian_hmm
from tests.privacy.wire import Wire
from tests.tables.sites import shop
from torch_spahm import InputError, Policy, PolicyError, gp, hmm, mixtures, nn, tables, topics
from torch_spahm.aggregation import run_rounds

X, ROWS = m.grid(0.2, 5.8, 20), [m.rows(0, 6, 90, seed=j) for j in range(3)]


def sgprs(rows=ROWS, points=lambda x: m.grid(0, 6, 7), **options):
    return [gp.GPClient(m.SGPR(x, y, points(x)), **options) for x, y in rows]


def error_of(result):
    return (gp.FusedGP.from_arrays(result).predict(X).mean - m.curve(X)).abs().max()


def test_a_site_of_two_rows_shows_nothing_and_still_counts_in_the_sums():
    (x, y), aggregator = m.rows(0, 6, 2), gp.GPAggregator("exact", refinement_rounds=0)
    wires = [Wire(sgprs([(x, y + shift), *ROWS[:2]])) for shift in (0, 9)]
    results = [wire.run(aggregator) for wire in wires]
    plain = [[v.tolist() for _, v in wire.arrays(0) if v.dtype != np.int64] for wire in wires]
    assert plain[0] == plain[1]  # whatever its targets are
    assert results[0].clients == ["0", "1", "2"]
    assert error_of(results[0]) < 0.3 < error_of(results[1])


def test_a_server_that_asks_for_single_rows_gets_none():
    rows = [(x, y + (19 * x[:, 0]).sin()) for x, y in (m.rows(0, 6, 300, seed=j) for j in (0, 1))]
    aggregator = gp.GPAggregator("fine", min_rows=1, learning_rows=1, refinement_rounds=1)
    wire = Wire(sgprs(rows))
    fused = gp.FusedGP.from_arrays(wire.run(aggregator))
    assert len(fused.fine_points) > 20
    assert dict(wire.arrays(0))["rows"].min() >= 3
    assert wire.shows(0, rows[0][0], 1e-9) == 0


def test_a_sample_has_rows_enough_for_the_total(monkeypatch):
    read, sums = [], gp._stages.refine.row_sums
    monkeypatch.setattr(
        gp._stages.refine, "row_sums", lambda b, x, *r: read.append(len(x)) or sums(b, x, *r)
    )
    run_rounds(gp.GPAggregator("exact", learning_rows=1, refinement_rounds=1), sgprs())
    assert read == [45] * 3  # 37 points need 74 rows


@pytest.mark.parametrize("count", [12, 90])
@pytest.mark.parametrize("has_rows", [True, False])
def test_points_at_rows_are_moved_and_thinned_and_keep_the_posterior(count, has_rows):
    models = [m.train_exactly(m.SVGP(x[:count].clone()), x, y) for x, y in ROWS]
    clients = [
        gp.GPClient(model, *(rows if has_rows else ()), likelihood=m.gaussian())
        for model, rows in zip(models, ROWS, strict=True)
    ]
    wire = Wire(clients)
    result = wire.run(gp.GPAggregator())
    assert wire.shows(0, ROWS[0][0], 1e-9) == 0
    assert len(dict(wire.arrays(0))["atoms"]) == (min(count, 30) if has_rows else count)
    assert torch.equal(gp.get_inducing_points(models[0]), ROWS[0][0][:count])
    unguarded = run_rounds(gp.GPAggregator(), clients, policy=Policy.open())
    m.assert_close(*(gp.FusedGP.from_arrays(r).predict(X).mean for r in (result, unguarded)), 0.02)


def test_a_point_on_one_persons_rows_is_moved():
    x, y = ROWS[0]
    x = torch.cat([x[:-4], torch.full((4, 1), 20.0)])
    model = m.SGPR(x, y, torch.cat([m.grid(0, 6, 5), x[-1:]]))
    for groups, is_shown in ((None, True), ([*range(86), *"aaaa"], False)):
        wire = Wire([gp.GPClient(model, groups=groups), *sgprs()])
        wire.run(gp.GPAggregator())
        assert wire.shows(0, x[-1:]) == is_shown


def test_a_total_too_detailed_for_its_rows_is_refused_and_the_server_told_only_the_rule():
    aggregator = gp.GPAggregator("exact", points=m.grid(0, 6, 140), refinement_rounds=0)
    with pytest.raises(PolicyError, match=r"140 features for 270 rows.*Policy\(max_features_per"):
        run_rounds(aggregator, sgprs())
    wire = Wire(sgprs())
    assert wire.run(aggregator).skipped == ["sums"]
    assert "'max_features_per_row'" in wire.text(0)
    assert "270" not in wire.text(0)


def test_a_site_alone_stops_before_its_sums_determine_its_rows(monkeypatch):
    assert error_of(run_rounds(gp.GPAggregator("exact"), sgprs(ROWS[:1]))) < 0.4
    monkeypatch.setattr("torch_spahm.gp._aggregator.is_spent", lambda state: False)
    with pytest.raises(PolicyError, match="is alone"):
        run_rounds(gp.GPAggregator("refine"), sgprs(ROWS[:1]))


def test_a_class_of_one_row_is_in_no_count_and_no_total():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(2, 6), torch.nn.ReLU(), torch.nn.Linear(6, 3))
    x, y, results = torch.randn(60, 2), torch.tensor([2] + [0, 1] * 29 + [0]), []
    for secret in (0.0, 5.0):
        own = torch.cat([torch.full((1, 2), secret), x[1:]])
        wire = Wire([nn.NetworkClient(net, own, y), nn.NetworkClient(net, x[1:], y[1:])])
        results.append(wire.run(nn.NetworkAggregator(refinement_rounds=2)))
        assert dict(wire.arrays(0))["class_counts"].tolist() == [30, 29, 0]
    assert all((results[0][k].numpy() == results[1][k].numpy()).all() for k in results[0])


@pytest.mark.parametrize(
    ("make", "has_rows"),
    [
        (lambda: KMeans(3, random_state=0), False),
        (lambda: GaussianMixture(3, random_state=0), False),
        (lambda: make_pipeline(MinMaxScaler(), GaussianMixture(3, random_state=0)), True),
    ],
)
def test_an_outlier_is_no_cluster_and_no_bound_of_a_scaler(make, has_rows):
    random = np.random.default_rng(0)
    rows = [random.normal(np.repeat([[0, 0], [30, 30]], 40, 0)) for _ in range(2)]
    rows[0][0] = outlier = [-91.2345, 87.6543]
    wire = Wire([mixtures.MixtureClient(make().fit(x), x if has_rows else None) for x in rows])
    result = wire.run(mixtures.MixtureAggregator(3 * has_rows))
    assert wire.shows(0, np.c_[outlier], 1e-3) == 0
    assert sorted(result.assignments[0].tolist())[0] == -1


@pytest.mark.parametrize("has_documents", [True, False])
def test_a_word_of_one_document_stays_at_its_site(has_documents):
    counts = np.random.default_rng(0).poisson(4 * np.eye(3, 4).repeat(9, 0))
    counts[0, 3] = 6
    words, model = (
        ["a", "b", "c", "Quill"],
        LatentDirichletAllocation(3, random_state=0).fit(counts),
    )
    wire = Wire([topics.LDAClient(model, words, counts if has_documents else None)] * 2)
    fused = topics.FusedLDA.from_arrays(wire.run(topics.LDAAggregator(2 * has_documents)))
    assert "Quill" not in wire.text(0)
    assert fused.vocabulary == words[:3]


def test_a_state_of_one_frame_is_withheld():
    models = [gaussian_hmm(CORNERS[:3], frames=100) for _ in range(2)]
    models[0]._parameters.moments.counts[1] = 1
    wire = Wire([*map(hmm.HMMClient, models)])
    first, second = wire.run(hmm.HMMAggregator()).assignments
    assert len(dict(wire.arrays(0))["atoms"]) == 2
    assert first.tolist() == [second[0], -1, second[2]]


class Surveying(tables.TableAggregator):
    def _steps(self, state):
        return super()._steps(state)[:3]


def table_wire(frames, policy=None):
    return Wire([tables.TableClient(own, str(j), policy=policy) for j, own in enumerate(frames)])


def test_an_identifier_named_as_the_target_stays_at_its_site():
    wire = table_wire([shop(j).assign(id=[f"PX{j}-{i}" for i in range(60)])[:40] for j in (0, 1)])
    with pytest.raises(InputError, match="no result"):
        wire.run(Surveying("id"))
    assert "PX" not in wire.text(0)


def test_an_identifier_that_one_persons_rows_repeat_is_no_category():
    people = [f"P{i // 6}" for i in range(60)]
    frames = [shop(j).assign(who=people, card=[f"C{j}{p}" for p in people]) for j in (0, 1)]
    for aggregator, policy in [
        (Surveying("price", group_column="who"), None),
        (Surveying("price"), Policy(group_column="who")),
    ]:
        wire = table_wire(frames, policy)
        assert "C0" not in wire.run(aggregator)["table/encoding"].numpy().tobytes().decode()
        assert "C0" not in wire.text(0)


def test_a_name_that_a_few_rows_repeat_stays_at_its_site_without_a_group_column():
    wire = table_wire(
        [shop(j).assign(who=[f"Name{j}x{i // 5}" for i in range(60)]) for j in (0, 1)]
    )
    encoding = wire.run(Surveying("price", holdout=0))["table/encoding"].numpy().tobytes().decode()
    assert "Name0" not in encoding + wire.text(0)


def test_a_category_is_named_only_if_it_is_common_over_all_the_sites():
    frames = [shop(j).assign(kind=["Usual"] * 58 + ["Shared", f"Only{j}"]) for j in range(3)]
    wire = table_wire(frames)
    encoding = wire.run(Surveying("price", holdout=0))["table/encoding"].numpy().tobytes().decode()
    assert "Shared" in encoding
    assert "Only" not in encoding + wire.text(0)


def test_a_thin_column_is_in_no_total():
    results = []
    for secret in (1234.5, 6789.5):
        wire = table_wire([shop(0).assign(bonus=[secret] + [None] * 59), shop(1)])
        aggregator, totals = Surveying("price", holdout=0), []
        aggregator.check = lambda stage, state, reply, totals=totals: totals.append(reply)
        wire.run(aggregator)
        results.append((wire.text(0), totals[-1]["moments"].tolist()))
    assert results[0] == results[1]


def test_two_hold_outs_never_differ_by_fewer_rows_than_the_floor():
    frame = shop(0).assign(day=range(60), who=np.arange(60) % 20)
    for options in ({}, {"time_column": "day"}, {"group_column": "who"}):
        held = []
        for share, seed in [(share / 100, seed) for share in range(15, 30) for seed in (0, 1)]:
            client = tables.TableClient(frame)
            client.reply(
                "columns",
                Surveying("price", holdout=share, seed=seed, **options).request("columns", {}),
            )
            held.append(client._site._is_held)
        gaps = (np.array(held)[:, None] != held).sum(2)
        assert gaps[gaps > 0].min() == (9 if "group_column" in options else 3)


def test_a_site_offers_only_its_own_columns():
    frames = [shop(j).assign(salary=range(60)) for j in (0, 1)]
    wire = table_wire(frames, Policy(columns=["size", "price"]))
    wire.run(Surveying("price"))
    assert "salary" not in wire.text(0)
    with pytest.raises(PolicyError, match="asked for the column 'salary'"):
        tables.fit(frames, "salary", policy=Policy(columns=["size"]))
    with pytest.raises(PolicyError, match=r"columns \['salary'\]"):
        run_rounds(
            gp.ScalingAggregator(),
            [gp.ScalingClient(frames[0][["size", "salary"]])] * 2,
            policy=Policy(columns=["size"]),
        )


def test_an_errors_text_stays_in_the_sites_own_log(caplog):
    wire = table_wire(
        [shop(0).assign(bonus=[f"{31 + i},417" for i in range(60)]), shop(1), shop(2)]
    )
    assert wire.run(Surveying("price")).lost == ["0"]
    assert ",417" in caplog.text
    assert "the site's own log" in wire.text(0)
    assert ",417" not in wire.text(0)


def test_the_record_says_what_was_sent_and_what_was_changed(tmp_path):
    policy = Policy(record=tmp_path / "sent.txt")
    clients = sgprs(points=lambda x: x[:5].clone())
    clients[0].policy = policy
    run_rounds(gp.GPAggregator("exact", refinement_rounds=0), clients)
    record = (tmp_path / "sent.txt").read_text()
    for said in ("round 1, match", "unmasked", "atoms: 5 × 2 numbers", "POLICY: Moved 5 of 5"):
        assert said in record.partition("round 2")[0]
    assert "masked among 3 sites" in record.partition("round 2, sums")[2]


def test_a_nodes_config_sets_its_policy():
    config = {"min-rows": 10, "columns": "a, b", "client-id": "x"}
    assert Policy._of_node(config) == Policy(10, ["a", "b"])
    assert Policy._of_node({"policy": "open"}) == Policy.open()


def test_all_the_totals_together_have_fewer_equations_than_there_are_targets(monkeypatch):
    aggregator, sizes = gp.GPAggregator("refine", refinement_rounds=20), []
    aggregate = aggregator.aggregate

    def counting(stage, state, replies):
        sizes.extend(reply["projection"].numel() for reply in replies if "projection" in reply)
        return aggregate(stage, state, replies)

    monkeypatch.setattr(aggregator, "aggregate", counting)
    result = run_rounds(aggregator, sgprs())
    assert len(sizes) > 1
    assert sum(sizes) <= 2 / 3 * 270
    assert not result.skipped
    assert error_of(result) < 0.3


@pytest.mark.parametrize("make", [KMeans, GaussianMixture])
def test_refinement_does_not_bring_an_outlier_back(make):
    random = np.random.default_rng(0)
    xs = [np.concatenate([c + random.normal(size=(40, 2)) for c in (0, 10)]) for _ in range(3)]
    xs[0] = np.vstack([xs[0], [999_999_999, 3]])
    models = [make(2 + (site == 0), random_state=0).fit(x) for site, x in enumerate(xs)]
    clients = [*map(mixtures.MixtureClient, models, xs)]
    means = run_rounds(mixtures.MixtureAggregator(5), clients)["atoms"].numpy()
    np.testing.assert_allclose(np.sort(means, 0), [[0, 0], [10, 10]], atol=0.3)


def test_a_rule_in_a_nodes_config_may_be_spelled_as_in_python():
    assert Policy._of_node({"min_rows": 20, "group-column": "id"}) == Policy(20, group_column="id")


def test_a_class_that_is_rare_at_each_site_but_common_overall_is_learned():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    centres, y = 6 * torch.eye(3)[:, :2], torch.tensor([2, 2] + [0, 1] * 20)
    clients = [nn.NetworkClient(net, centres[y] + torch.randn(42, 2) / 3, y) for _ in range(5)]
    result = run_rounds(nn.NetworkAggregator(refinement_rounds=2), clients)
    assert clients[0].predictor(result)(centres).argmax(1).tolist() == [0, 1, 2]
