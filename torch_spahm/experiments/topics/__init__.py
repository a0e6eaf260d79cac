"""Each book finds its own topics, the paper's Gaussian ones or an HDP's, and SPAHM fuses them."""

from torch_spahm.experiments.topics._corpus import Corpus, read_corpus
from torch_spahm.experiments.topics._passages import Passages, read_passages
from torch_spahm.experiments.topics._report import RefinedTopic, Topic
from torch_spahm.experiments.topics._run import METHODS, run_topics
from torch_spahm.experiments.topics._run_hdp import HDP_METHODS, run_hdp_topics

__all__ = [
    "HDP_METHODS",
    "METHODS",
    "Corpus",
    "Passages",
    "RefinedTopic",
    "Topic",
    "read_corpus",
    "read_passages",
    "run_hdp_topics",
    "run_topics",
]
