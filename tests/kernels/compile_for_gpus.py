"""Compile the Triton kernels for one kind of GPU, with no card present, and print a JSON report.

It runs as a process of its own, because Triton chooses between compiling and interpreting at import.
The real backend's launches go through Triton's own JIT, up to the point of running them.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from nemo_optim.kernels.gpu import backend as triton_backend
from nemo_optim.kernels.interface import HYPERPARAM_COLUMNS, StepDecision
from tests.kernels.variants import VARIANTS, in_dtypes, name, one_row

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def compile_every_variant(target):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )
    vendors = triton_backend.VENDOR_OPTIONS
    shared = {key: value for key, value in triton_backend.OPTIONS.items() if key not in vendors["cuda"]}
    found, options = {}, shared | vendors[target.backend]
    for variant in VARIANTS:
        weight, master, grad = (torch.zeros(1, dtype=dtype) for dtype in variant[:3])
        labels = {"measure": f"measure {name(variant[2:3])}", "update": f"update {name(variant)}"}

        def compile_only(kernel, programs, *args, labels=labels, **constants):
            compiled = kernel.warmup(*args, grid=(programs,), **constants, **options)
            found[labels.get(kernel.__name__, kernel.__name__)] = compiled

        triton_backend.launch = compile_only
        backend = triton_backend.TritonBackend(torch.device("cpu"))
        backend.measure([grad], [True], torch.ones(()))
        update = backend.prepare(in_dtypes(one_row("cpu", weight, grad, master=master), *variant[3:]))
        hyperparams = torch.zeros(1, HYPERPARAM_COLUMNS, dtype=torch.float64)
        update(hyperparams, StepDecision(torch.ones(()), torch.tensor(False)))
    return found


def inspect(compiled):
    """Memory instructions in the final machine code, and the stack and local memory that spills would use."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)
    report = {key.lower(): int(re.search(rf"\b{key}:(\d+)", usage)[1]) for key in ("REG", "STACK", "LOCAL")}
    return report | {
        "shared": compiled.metadata.shared,
        "accesses": re.findall(r"\b(?:LDG|STG|LDL|STL|ATOMG?|REDG?)\b[.\w]*", code),
    }


if __name__ == "__main__":
    report = {}
    for label, compiled in compile_every_variant(TARGETS[sys.argv[1]]).items():
        report[label] = {"bytes": len(compiled.kernel)} | (
            inspect(compiled) if sys.argv[1] == "sm_90" else {}
        )
    print(json.dumps(report))
