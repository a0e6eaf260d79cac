"""The layers' sums, against dense formulas on the pooled rows."""

import math

import pytest
import torch
from torch.testing import assert_close

from torch_spahm.gp._layers import rounds
from torch_spahm.gp._layers.links import Classes, Warp
from torch_spahm.gp._layers.own import Effects, Personal
from torch_spahm.gp._layers.rounds import Learning
from torch_spahm.gp._layers.shared import Rows, gram_of


def sites(seed, link, sizes=(1, 4, 40, 75)):
    random = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=random, dtype=torch.float64)

    found = []
    for x in (normal(size, 2) for size in sizes):
        y = (2 * x[:, 0]).sin() + (0.5 + 0.3 * normal(1)) * x[:, 1] + normal(1)
        y = y + 0.3 * normal(len(x))
        found.append(Rows(x, y if link.has_noise else (y > 0).double()))
    return found


def begin(link, data, points=6):
    is_time, rows = torch.zeros(2).bool(), sum(len(own.x) for own in data)
    return Learning.begin(link, torch.tensor([True, False]), is_time, rows, points, True)


def play(state, data):
    sums = [rounds.statistics(state, own) for own in data]
    assert {name: tuple(value.shape) for name, value in sums[0].items()} == rounds.shapes(state)
    return rounds.step(state, {name: sum(own[name] for own in sums) for name in sums[0]})


def dense(model, data, ratios):
    """Condition the weights on all the rows at once, with sites' effects as correlated noise."""
    features, (_, _, variances, noise) = model.features, model.weights
    prior = features.whitener * variances[0, features.groups.of] @ features.whitener.T
    x, y = (torch.cat([own[at] for own in data]) for at in range(2))
    lines = [features.line(own.x) for own in data]
    rest = torch.block_diag(*(line * ratios @ line.T for line in lines)) + torch.eye(len(x))
    design = features(x)
    gain = torch.linalg.solve(design @ prior @ design.T + noise * rest, design @ prior).T
    return gain @ y, prior - gain @ design @ prior


@pytest.mark.parametrize("seed", range(3))
def test_the_sums_give_the_posterior_of_the_pooled_rows(seed):
    data = sites(seed, link := Warp.candidates(-math.inf))
    before = play(play(begin(link, data), data), data)
    model = play(before, data).model
    mean, covariance = dense(model, data, before.model.spread[0, :-1] / before.model.weights.noise)
    at = model.features(data[-1].x)
    found = model.moments(data[-1].x)
    assert_close(found[0][0], at @ mean, atol=1e-6, rtol=0)
    assert_close(found[1][0], (at @ covariance * at).sum(1), atol=1e-6, rtol=0)


def test_later_rows_count_as_if_they_had_been_there():
    data = sites(0, link := Warp.candidates(-math.inf), (30, 50, 70))
    first, later = [own.first(25) for own in data], [own.take(slice(25, None)) for own in data]
    before = play(play(begin(link, first), first), first)
    state = play(before, first)
    ratios = before.model.spread / before.model.weights.noise
    state.model.spread.copy_(ratios * state.model.weights.noise)
    size = len(state.model.features)
    total = sum(
        rounds.later_statistics(state, *own, size) for own in zip(first, later, strict=True)
    )
    model, x = rounds.with_later_rows(state.model, total), data[0].x
    expected = model.features(x) @ dense(model, data, ratios[0, :-1])[0]
    assert_close(model.mean(x)[0], expected, atol=1e-6, rtol=0)


def test_classes_end_near_the_mode_of_the_pooled_posterior():
    data = sites(1, link := Classes(torch.tensor(2)), (60, 80, 100, 120))
    state = begin(link, data, points=0)
    for _ in range(12):
        state = play(state, data)
    model, prior = state.model, state.model.weights.variances[0, state.model.features.groups.of]
    w, u = torch.zeros_like(prior).requires_grad_(), prior.new_zeros(4, 3).requires_grad_()
    search = torch.optim.LBFGS([w, u], max_iter=300, line_search_fn="strong_wolfe")

    def loss():
        search.zero_grad()
        value = (w**2 / prior).sum() / 2 + (u**2 / model.spread[0, :-1]).sum() / 2
        for (x, y, _), own in zip(data, u, strict=True):
            odds = model.features(x) @ w + model.features.line(x) @ own
            value = value + torch.binary_cross_entropy_with_logits(odds, y).sum()
        value.backward()
        return value

    search.step(loss)
    x = data[0].x
    assert_close(model.mean(x)[0], model.features(x) @ w.detach(), atol=0.15, rtol=0)


@pytest.mark.parametrize("output", range(3))
def test_a_warp_has_its_inverse_and_its_slope(output):
    warp, y = Warp.candidates(-0.7).only(output), torch.linspace(-2, 9, 50).double()
    assert_close(warp.inverse(warp.targets(y)[0]), y)
    slopes = (warp.targets(y + 1e-6) - warp.targets(y - 1e-6)) / 2e-6
    assert_close(warp.log_slopes(y), slopes.log(), atol=1e-5, rtol=0)


def test_a_site_keeps_its_rows_only_if_their_neighbours_help():
    data = sites(2, link := Warp.candidates(-math.inf), (500, 500))
    rippled = Rows(data[0].x, data[0].y + (12 * data[0].x[:, 1]).sin())
    model = rounds.learn(begin(link, data), data)
    assert Personal.fit(model, data[1]).layers == [None]
    old, (x, y, _) = rippled.first(400), rippled.take(slice(400, None))
    plain, near = (
        (own.predict(model, x).mean[0] - y).std()
        for own in (Effects.fit(model, old, "few"), Personal.read(Personal.fit(model, old).write()))
    )
    assert near < 0.7 * plain


@pytest.mark.parametrize("size", [3, 96, 200])
def test_a_gram_matrix_in_bands_is_the_plain_product(size):
    random = torch.Generator().manual_seed(size)
    design, weights, targets = (
        torch.rand(shape, generator=random).double() for shape in ((40, size), (2, 40), (2, 40))
    )
    whole = torch.cat([design.expand(2, -1, -1), targets[..., None]], 2)
    expected = torch.einsum("tn,tni,tnj->tij", weights, whole, whole)
    assert_close(gram_of(design, weights, targets), expected)
