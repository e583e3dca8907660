"""Settings for a corpus, and the tokens behind one."""

import json

import numpy as np
import pytest

from nemo_optim.training.config.schema import Config
from nemo_optim.training.data import load_corpus, prepare
from nemo_optim.training.errors import ConfigError

GPT2 = "distilbert/distilgpt2"
TEXT = "".join(f"Line {number}: naïve café, 東京 and 🙂.\n" + "\n" * (number % 3 == 1) for number in range(9))
DOCUMENTS = [TEXT, "a\u2028b\x85c\r\nd", "", '  "text" ']
STUB = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)


def settings(path, seq_length=8, **data):
    config = Config()
    config.model.seq_length, config.data.val_fraction = seq_length, 0.1
    config.data.path = json.loads(json.dumps(path, default=str))
    vars(config.data).update(data)
    return config


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_pair(prefix, *documents, dtype=np.uint16):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        builder.add_document(list(document), [len(document)])
    builder.finalize(f"{prefix}.idx")
    return prefix


def tokens(path, **data):
    """As megatron-core's reader finds them in the pairs that `prepare` names."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    lines = prepare(settings(path, **data)).splitlines()
    pairs = [IndexedDataset(line.split(maxsplit=1)[1]) for line in lines if line.startswith("tokens")]
    return [token for pair in pairs for number in range(len(pair)) for token in pair[number].tolist()]


def separated(*documents):
    return list("".join(f"{text}\0" for text in documents).encode())


def refusal(path, **data):
    with pytest.raises(ConfigError) as caught:
        load_corpus(settings(path, **data))
    assert "\n" not in str(caught.value)
    return str(caught.value)
