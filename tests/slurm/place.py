"""A task that takes the trainer's checks and prints its place, without the seconds that torch would take."""

import json
import os
import sys

from nemo_optim.training.config.layout import resolve_layout
from nemo_optim.training.errors import ConfigError
from nemo_optim.training.launch.console import fail
from nemo_optim.training.launch.environment import check_gpus
from nemo_optim.training.launch.world import is_first_rank, read_world
from tests.training.small import small_config

try:
    world, config = read_world(), small_config("model.global_batch_size=48", *sys.argv[1:])
    resolve_layout(config, world, micro_overridden=True)
    devices = config.trainer.devices
    check_gpus(devices, len(os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()))
except ConfigError as error:
    fail(str(error))
    sys.exit(1)
assert "torch" not in sys.modules
place = [world.rank, world.size, world.local_rank, world.local_size] if world else None
os.write(1, f"{json.dumps([place, config.trainer.num_nodes, devices, is_first_rank()])}\n".encode())
