"""From `data.path` to samples. Importing this loads neither torch nor megatron-core."""

from nemo_optim.training.data.corpus import Corpus, Samples
from nemo_optim.training.data.loading import load_corpus, prepare

__all__ = ["Corpus", "Samples", "load_corpus", "prepare"]
