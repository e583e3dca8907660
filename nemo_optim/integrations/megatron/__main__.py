"""Run a Megatron-LM script, unedited, with nemo-optim's fused Adam as its optimizer.

usage: python -m nemo_optim.integrations.megatron SCRIPT [ARGUMENTS...]
       torchrun [OPTIONS...] -m nemo_optim.integrations.megatron SCRIPT [ARGUMENTS...]
"""

import runpy
import sys
from collections.abc import Sequence
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_optim.integrations import megatron as integration

_MODULE = "megatron.core.optimizer"
_PRECISION_SETTINGS = (
    *("use_precision_aware_optimizer", "exp_avg_dtype", "exp_avg_sq_dtype"),
    *("main_grads_dtype", "main_params_dtype"),
)


class _Replacer:
    """An import hook that replaces `get_megatron_optimizer` as soon as the script has imported it.

    Importing it here would come too early: a script may first set `sys.path` or environment variables.
    """

    used = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_replace(module: ModuleType) -> None:
                execute(module)
                self._replace(module)

            spec.loader.exec_module = execute_and_replace
        return spec

    def _replace(self, module: Any) -> None:
        @wraps(module.get_megatron_optimizer)
        def get_megatron_optimizer(*args: Any, **kwargs: Any) -> Any:
            from torch.distributed import get_rank

            optimizer = integration.get_megatron_optimizer(*args, **kwargs)
            if not self.used and get_rank() == 0:
                print(f"> the optimizer is nemo-optim's fused Adam ({optimizer.backend} backend)", flush=True)
            self.used = True
            return optimizer

        module.get_megatron_optimizer = get_megatron_optimizer
        _allow_narrow_moments(module.OptimizerConfig)


def _allow_narrow_moments(config_class: Any) -> None:
    """Hide the settings for narrow state from the config's checks, which demand Transformer Engine."""
    method = "validate" if hasattr(config_class, "validate") else "__post_init__"  # new and old releases
    check = getattr(config_class, method)

    def check_the_rest(config: Any) -> None:
        hidden = {name: getattr(config, name) for name in _PRECISION_SETTINGS}
        vars(config).update({name: getattr(config_class, name) for name in hidden})  # the defaults
        check(config)
        vars(config).update(hidden)

    setattr(config_class, method, check_the_rest)


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    # torch.distributed.launch puts --local-rank ahead of the script's name.
    leading = [argument for argument in arguments[:1] if argument.startswith("--local")]
    if not arguments[len(leading) :]:
        sys.exit(__doc__)
    script, *rest = arguments[len(leading) :]
    if not Path(script).is_file():
        sys.exit(f"{script} is not a file. Name the training script first, and then its arguments")
    replacer = _Replacer()
    sys.meta_path.insert(0, replacer)
    sys.argv = [script, *leading, *rest]
    sys.path.insert(0, str(Path(script).resolve().parent))  # as `python SCRIPT` does
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    if not replacer.used:
        print(f"nemo-optim was not used: {script} never called get_megatron_optimizer.", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
