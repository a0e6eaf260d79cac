"""Refusals: atoms outside a family's support, bad hyperparameters, and mistakes in a new family."""

import re

import pytest
from torch import Tensor

from tests.families.cases import LogNormalPoisson, WaitingTimes
from torch_spahm import FormatError, Fusion, InputError, fuse
from torch_spahm.families import (
    BinaryFeatures,
    DirichletMultinomial,
    ExponentialFamily,
    GammaPoisson,
    Gaussian,
    NormalInverseWishart,
    Product,
    VonMisesFisher,
    hyperparameter,
)


@pytest.mark.parametrize(
    ("family", "good", "bad", "message"),
    [
        (GammaPoisson(), [1, 2], [1, 2.5], "column 1: GammaPoisson expected whole numbers from 0"),
        (GammaPoisson(), [1, 2], [-1, 2], "from 0 up, got -1."),
        (BinaryFeatures(), [0, 1], [0, 2], "column 1: BinaryFeatures expected 0 or 1, got 2."),
        (VonMisesFisher(), [0, 1], [3, 4], "length 1, got 5. Divide"),
        (DirichletMultinomial(), [3, 4], [3, -4], "numbers from 0 up, got -4."),
        (DirichletMultinomial(draws=9), [3, 4], [0, 0], "a positive sum, got 0."),
        (Gaussian(weighted=True), [1, 5], [1, 0], "column 1: Gaussian expected a weight"),
        (WaitingTimes(), [1, 2], [0, 2], "WaitingTimes expected numbers above 0, got 0."),
        (Product([(Gaussian(), 1), (BinaryFeatures(), 1)]), [7, 1], [7, 7], "column 1: Binary"),
        (Product([(Gaussian(), 1), (VonMisesFisher(), 2)]), [7, 0, 1], [7, 0, 0], "columns 1 to 2"),
    ],
)
def test_a_value_outside_the_support_is_located(family, good, bad, message):
    with pytest.raises(InputError, match=f"^Client 2, row 1.*{re.escape(message)}"):
        fuse([[good], [], [good, bad]], family=family)
    with pytest.raises(InputError, match=f"^The new client, row 0.*{re.escape(message)}"):
        fuse([[good]], family=family).match([bad])


def test_counts_and_probability_vectors_mix_only_if_told_how():
    counts, shares = [[30, 10]], [[0.75, 0.25]]
    for local in ([counts, counts, shares], [shares, shares, counts]):
        with pytest.raises(InputError, match=r"Client 2, row 0.*give `draws`"):
            fuse(local, family=DirichletMultinomial())
        assert fuse(local, family=DirichletMultinomial(draws=40)).counts.tolist() == [3]


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (GammaPoisson, {"rate": 0}, "rate to hold numbers above 0"),
        (GammaPoisson, {"rate": float("inf")}, "rate to hold"),
        (GammaPoisson, {"rate": "fast"}, "rate to be numbers"),
        (GammaPoisson, {"rate": [1, 2]}, "rate to fit atoms of width 3"),
        (BinaryFeatures, {"concentration": [1, 2, 3]}, "concentration to be a number"),
        (BinaryFeatures, {"mean": 1}, "mean to hold"),
        (VonMisesFisher, {"mean_direction": [0, 0, 0]}, "vector of zeros"),
        (DirichletMultinomial, {"draws": 0}, "draws above 0"),
        (NormalInverseWishart, {"degrees_of_freedom": 2}, "above 2 for atoms of width 3"),
        (NormalInverseWishart, {"scale": [[1, 2], [2, 1]]}, "positive definite"),
        (NormalInverseWishart, {"scale": [[1, 0], [0, 1]]}, "scale to fit atoms of width 3"),
        (NormalInverseWishart, {"scale": [[1]]}, "scale to fit atoms of width 3"),
        (Gaussian, {"weighted": [1, 2]}, "weighted to be True or False"),
        (LogNormalPoisson, {"num_samples": 0}, "num_samples"),
        (Product, {"parts": [Gaussian()]}, "list of (family, number of columns)"),
        (Product, {"parts": []}, "list of (family, number of columns)"),
        (Product, {"parts": [(Gaussian(), 1), (Gaussian(), 1)]}, "width 1 + 1, got width 3"),
    ],
)
def test_a_bad_argument_is_named(kind, arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        fuse([[[0, 0, 1]]], family=kind(**arguments))


def test_covariances_too_large_to_hold_are_refused():
    with pytest.raises(InputError, match="2 atoms of width 100,000 need more than the limit"):
        fuse([[[0] * 100_000], [[1] * 100_000]], family=NormalInverseWishart())


def test_mistakes_in_a_new_family_are_explained():
    class Unsummed(ExponentialFamily):
        def log_normalizer(self, count, total):
            return total**2 / (1 + count)

    class NoSupport(ExponentialFamily):
        rate: Tensor = hyperparameter()

        def log_normalizer(self, count, total):
            return (self.rate + total).log().sum(-1)

    with pytest.raises(InputError, match="Sum over the columns"):
        fuse([[[1, 2]]], family=Unsummed())
    with pytest.raises(InputError, match="finite log marginal"):
        fuse([[[1, 2], [4, -5]]], family=NoSupport())


def test_a_users_family_loads_only_from_the_class_given(tmp_path):
    family = Product([(Gaussian(), 1), (WaitingTimes(), 1)])
    fuse([[[1, 2]]], family=family).save(tmp_path / "fusion")
    with pytest.raises(FormatError, match=re.escape("families=[WaitingTimes]")):
        Fusion.load(tmp_path / "fusion")
    changed = type("WaitingTimes", (BinaryFeatures,), {})
    with pytest.raises(FormatError, match="does not fit its class"):
        Fusion.load(tmp_path / "fusion", families=[changed])
    loaded = Fusion.load(tmp_path / "fusion", families=[WaitingTimes])
    assert type(loaded.family.parts[1][0]) is WaitingTimes
