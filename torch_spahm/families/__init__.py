"""Likelihoods: how a global atom is drawn, and how clients' copies scatter around it."""

from torch_spahm.families._hyperparameters import hyperparameter
from torch_spahm.families._support import Violation
from torch_spahm.families.base import Family
from torch_spahm.families.binary_features import BinaryFeatures
from torch_spahm.families.dirichlet_multinomial import DirichletMultinomial
from torch_spahm.families.exponential import ExponentialFamily
from torch_spahm.families.gamma_poisson import GammaPoisson
from torch_spahm.families.gaussian import Gaussian
from torch_spahm.families.monte_carlo import MonteCarloFamily
from torch_spahm.families.normal_inverse_wishart import NormalInverseWishart
from torch_spahm.families.product import Product
from torch_spahm.families.von_mises_fisher import VonMisesFisher

__all__ = [
    "BinaryFeatures",
    "DirichletMultinomial",
    "ExponentialFamily",
    "Family",
    "GammaPoisson",
    "Gaussian",
    "MonteCarloFamily",
    "NormalInverseWishart",
    "Product",
    "Violation",
    "VonMisesFisher",
    "hyperparameter",
]
