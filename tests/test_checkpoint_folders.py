"""Checkpoint folders, apart from any trainer."""

from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from nemo_optim import DistributedFusedAdam
from nemo_optim.checkpoint import folders
from nemo_optim.optimizers.sharded.chunks import own_chunks


def save_beside_a_rename(main):
    optimizer = DistributedFusedAdam([weight := torch.ones(4096, requires_grad=True)])
    weight.sum().backward()
    optimizer.step()
    with patch.object(Path, "glob", side_effect=FileNotFoundError) if dist.get_rank() else nullcontext():
        folders.save(main, {}, list(own_chunks(optimizer, 0)), 1)


def test_only_the_first_rank_lists_a_folder_that_it_may_be_renaming(ranks, tmp_path):
    ranks.run(2, save_beside_a_rename, main := tmp_path / "checkpoint/main.pt")
    chunks = folders.find_chunks(torch.load(main), main)
    assert {file.name for file in chunks.iterdir()} == {".metadata", "__0_0.distcp", "__1_0.distcp"}
