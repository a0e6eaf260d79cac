"""Federated sparse Gaussian processes, for GPyTorch models."""

from torch_spahm.aggregation import run_rounds
from torch_spahm.gp._aggregator import GPAggregator
from torch_spahm.gp._client import GPClient
from torch_spahm.gp._fused import FusedGP
from torch_spahm.gp._in_process import fuse_models
from torch_spahm.gp._learner import SparseGP, fit_sparse_gp
from torch_spahm.gp._models import UnsupportedModelError
from torch_spahm.gp._personal import PersonalGP
from torch_spahm.gp._privacy import PrivacyWarning
from torch_spahm.gp._scaling import ScalingAggregator, ScalingClient
from torch_spahm.gp._swap import (
    get_inducing_points,
    get_inducing_values,
    load_state_dict,
    set_inducing_points,
)

__all__ = [
    "FusedGP",
    "GPAggregator",
    "GPClient",
    "PersonalGP",
    "PrivacyWarning",
    "ScalingAggregator",
    "ScalingClient",
    "SparseGP",
    "UnsupportedModelError",
    "fit_sparse_gp",
    "fuse_models",
    "get_inducing_points",
    "get_inducing_values",
    "load_state_dict",
    "run_rounds",
    "set_inducing_points",
]
