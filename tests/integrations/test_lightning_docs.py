"""The examples of docs/lightning.md, straight from the page. NeMo's is in test_nemo.py."""

import math

from tests.integrations.lightning_support import run_example


def test_fused_precision(tmp_path):
    name, steps, norm = run_example("FusedPrecision", tmp_path)
    assert (name, steps) == ("MegatronFusedAdam", 4)
    assert 0 < norm < math.inf


def test_zero2_strategy(ranks, tmp_path):
    first, second = ranks.run(2, run_example, "Zero2Strategy", tmp_path)
    assert first == second
    assert first[:2] == ("DistributedFusedAdam", 8)
    assert (tmp_path / "checkpoints" / "last.ckpt" / "lightning.pt").is_file()
    assert (tmp_path / "whole.ckpt").is_file()
