"""A Megatron-LM training script that knows nothing of nemo-optim. It records each step in --record."""

import hashlib
import json
from contextlib import nullcontext
from pathlib import Path

import torch
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import (
    gpt_config_from_args,
    gpt_data_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import Callback
from megatron.training.global_vars import set_run_config

from tests.support.megatron_on_cpu import megatron_on_cpu


class Progressions(torch.utils.data.Dataset):
    """Each sample counts up from its own start by 1, 2 or 3, which a model learns within a few steps."""

    def __len__(self):
        return 1024

    def __getitem__(self, index):
        return (7 * index + torch.arange(get_args().seq_length + 1) * (1 + index % 3)) % 32


def datasets(sizes, vp_stage=None):
    return Progressions(), None, None


datasets.is_distributed = True


def forward_step(batches, model):
    samples = next(batches).cuda()
    tokens, labels = samples[:, :-1].contiguous(), samples[:, 1:].contiguous()
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    mask = (positions[None] > positions[:, None])[None, None]

    def loss(losses):
        total, count = (
            losses.float().sum(),
            torch.tensor(losses.numel(), dtype=torch.int, device=losses.device),
        )
        return total, count, {"lm loss": torch.stack([total.detach(), count.float()])}

    return model(tokens, positions.expand_as(tokens), mask, labels=labels), loss


class Recorder(Callback):
    def __init__(self):
        self.steps = []

    def on_train_step_end(self, context):
        loss = context.loss_dict.get("lm loss")
        self.steps.append(
            {
                "loss": None if loss is None else float(loss),
                "norm": float(context.grad_norm or 0),
                "skipped": bool(context.skipped_iter),
                "scale": context.optimizer.get_loss_scale().item(),
            }
        )

    def on_train_end(self, context):
        digest = hashlib.sha256()
        for param in (param for chunk in context.model for param in chunk.parameters()):
            digest.update(param.detach().float().cpu().numpy())
        record = {
            "steps": self.steps,
            "weights": digest.hexdigest(),
            "by": type(context.optimizer).__module__,
        }
        Path(get_args().record, f"{torch.distributed.get_rank()}.json").write_text(json.dumps(record))


def add_arguments(parser):
    parser.add_argument("--record", required=True)
    return parser


def main():
    with nullcontext() if torch.cuda.is_available() else megatron_on_cpu():
        args = parse_and_validate_args(add_arguments)
        data = gpt_data_config_from_args(args)
        config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args), data_cfg=data)
        set_run_config(config)
        pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step, callbacks=[Recorder()])


if __name__ == "__main__":
    main()
