"""Turns `data.path` into samples. Importing this loads neither torch nor megatron-core."""

from nemo_optim.training.data.loading import Corpus, corpus_for_resume, load_corpus, prepare
from nemo_optim.training.data.splits import Samples

__all__ = ["Corpus", "Samples", "corpus_for_resume", "load_corpus", "prepare"]
