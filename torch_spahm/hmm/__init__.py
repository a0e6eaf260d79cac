"""Federated hidden Markov models: the HDP-HMM, the BP-HMM, and fusion of those or of hmmlearn's."""

from torch_spahm.hmm._aggregator import HMMAggregator
from torch_spahm.hmm._bp.learner import fit_bphmm
from torch_spahm.hmm._bp.result import BPHMM
from torch_spahm.hmm._client import HMMClient
from torch_spahm.hmm._fused import FusedHMM
from torch_spahm.hmm._in_process import fuse_models
from torch_spahm.hmm._learner import fit_hmm
from torch_spahm.hmm._model import HMM

__all__ = [
    "BPHMM",
    "HMM",
    "FusedHMM",
    "HMMAggregator",
    "HMMClient",
    "fit_bphmm",
    "fit_hmm",
    "fuse_models",
]
