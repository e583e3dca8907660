"""The stages, in the order in which they run: the most informative first.

To add one, write a function that takes a `Context` and name it here. It must also work, in seconds, when
`context.rehearsal` is set: the tests rehearse every stage in this list.
"""

from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    function: str
    """`module:name`. Only the stage's own process imports it."""
    limit: float
    """Seconds after which the stage is killed. Keep it under 8 minutes."""
    summary: str


STAGES = [
    Stage("doctor", f"{__package__}.suite:doctor", 180, "versions, and the kernels against the reference"),
    Stage("benchmark", f"{__package__}.benchmark:eager", 240, "the step against its eager peers"),
    Stage("nccl", f"{__package__}.suite:nccl", 180, "collectives, optimizers and scalers on one NCCL rank"),
    Stage("fsdp", f"{__package__}.suite:fsdp", 300, "FSDP2 and FSDP1 over NCCL: steps, offload and resume"),
    Stage("train-bf16", f"{__package__}.train:bf16", 420, "train.py in bf16: stop, resume and speed"),
    Stage(
        "llama", f"{__package__}.train:llama", 420, "a Llama's MFU, with the fusions, without, and compiled"
    ),
    Stage("tests", f"{__package__}.suite:gpu_tests", 450, "the other tests marked gpu"),
    Stage("megatron", f"{__package__}.megatron_step:against_stock", 300, "the step against megatron-core's"),
    Stage("moments", f"{__package__}.moments:moments", 240, "bf16 and 8-bit moments: bits and speed"),
    Stage("muon", f"{__package__}.muon:muon", 300, "Muon against the CPU's, and its speed against torch's"),
    Stage("sweep", f"{__package__}.sweep:sweep", 420, "block sizes, warps and the register limit"),
    Stage("train-fp16", f"{__package__}.train:fp16", 420, "train.py in fp16: stop, resume and speed"),
    Stage("compiled", f"{__package__}.benchmark:compiled", 300, "the step against torch.compile"),
]
