"""Which learner and which likelihood serve a family."""

from torch import Tensor

from torch_spahm.families import DirichletMultinomial, ExponentialFamily, Family, Gaussian, Product
from torch_spahm.families.product import split_atoms
from torch_spahm.search.arrays import Indices
from torch_spahm.search.likelihoods.base import Likelihood
from torch_spahm.search.likelihoods.exponential import exponential_learner, multinomial_learner
from torch_spahm.search.likelihoods.gaussian import GaussianLikelihood
from torch_spahm.search.likelihoods.gaussian_learner import GaussianLearner
from torch_spahm.search.likelihoods.plain import Learner
from torch_spahm.search.likelihoods.product import ProductLearner, ProductLikelihood


def learner_for(family: Family, atoms: Tensor, owners: Tensor) -> Learner:
    """Prepare to learn the unset hyperparameters from atoms, (N, D), of clients `owners`, (N,)."""
    match family:
        case Gaussian():
            return GaussianLearner(family, atoms, owners)
        case DirichletMultinomial():
            return multinomial_learner(family, atoms, owners)
        case ExponentialFamily():
            return exponential_learner(family, atoms, owners)
        case Product():
            learners = [learner_for(*part, owners) for part in split_atoms(family, atoms)]
            return ProductLearner(family, learners, atoms, owners)
    return Learner([family])


def likelihood_of(family: Family, atoms: Tensor, sizes: Indices) -> Likelihood:
    """Apply a complete family to the atoms, (N, D), of consecutive clients, (J,)."""
    match family:
        case Gaussian():
            return GaussianLikelihood.given(family, atoms, sizes)
        case Product():
            parts = [likelihood_of(*part, sizes) for part in split_atoms(family, atoms)]
            return ProductLikelihood.of(family, parts)
    return Learner([family]).likelihood(family, atoms, sizes)
