"""Federated sparse Gaussian processes, for GPyTorch models."""

import sys

from torch_spahm.aggregation import run_rounds
from torch_spahm.gp._aggregator import GPAggregator
from torch_spahm.gp._client import GPClient
from torch_spahm.gp._in_process import fuse_models
from torch_spahm.gp._learners.regression import SparseGP, fit_sparse_gp
from torch_spahm.gp._models import UnsupportedModelError
from torch_spahm.gp._models.privacy import PrivacyWarning
from torch_spahm.gp._models.swap import (
    get_inducing_points,
    get_inducing_values,
    load_state_dict,
    set_inducing_points,
)
from torch_spahm.gp._result.fused import FusedGP
from torch_spahm.gp._result.personal import PersonalGP
from torch_spahm.gp._stages.private import PrivateAggregator, PrivateClient, fuse_private
from torch_spahm.gp._stages.scaling import ScalingAggregator, ScalingClient

# A pickle, such as `torch.save(model)` writes, names the module that each class was in.
_MOVED = {
    "_fine": "_maths",
    "_fine.layer": "_maths.fine_layer",
    "_fused": "_result.fused",
    "_hyperparameters": "_maths.hyperparameters",
    "_jitter": "_models.jitter",
    "_learner": "_learners.regression",
    "_personal": "_result.personal",
    "_posterior": "_maths.posterior",
    "_prior": "_maths.prior",
}
sys.modules.update({f"{__name__}.{a}": sys.modules[f"{__name__}.{b}"] for a, b in _MOVED.items()})

__all__ = [
    "FusedGP",
    "GPAggregator",
    "GPClient",
    "PersonalGP",
    "PrivacyWarning",
    "PrivateAggregator",
    "PrivateClient",
    "ScalingAggregator",
    "ScalingClient",
    "SparseGP",
    "UnsupportedModelError",
    "fit_sparse_gp",
    "fuse_models",
    "fuse_private",
    "get_inducing_points",
    "get_inducing_values",
    "load_state_dict",
    "run_rounds",
    "set_inducing_points",
]
