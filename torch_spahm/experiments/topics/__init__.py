"""The paper's study of Gaussian topics: each book finds its own, and SPAHM fuses them."""

from torch_spahm.experiments.topics._corpus import Corpus, read_corpus
from torch_spahm.experiments.topics._run import METHODS, Topic, run_topics

__all__ = ["METHODS", "Corpus", "Topic", "read_corpus", "run_topics"]
