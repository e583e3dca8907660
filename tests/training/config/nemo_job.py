"""Writes a job in NeMo's layout, with its data and its tokenizer."""

import json
import string
from pathlib import Path

JOB = Path(__file__).with_suffix(".yaml").read_text()
PATHS = ("data_dir=data", "base_results_dir=out")


def write_job(folder):
    (folder / "job.yaml").write_text(JOB)
    (data := folder / "data").mkdir()
    for step, name in enumerate(("a", "b", "c"), start=2):
        letters = [string.ascii_lowercase[(index * index // step) % 26] for index in range(1500)]
        records = ({"text": "".join(letters[start : start + 7])} for start in range(0, 1500, 7))
        (data / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    tokens = [*string.ascii_lowercase, "aa", "ac", "<|endoftext|>"]
    for name, order, merge in (("letters", tokens, "a a"), ("other", tokens[::-1], "a c")):
        (data / f"{name}-vocab.json").write_text(json.dumps({token: n for n, token in enumerate(order)}))
        (data / f"{name}-merges.txt").write_text(f"#version: 0.2\n{merge}\n")
