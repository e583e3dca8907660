from tests.support.needs import skip_without

NEEDS = {
    "accelerate": ("accelerate",),
    "hivemind": ("hivemind",),
    "lightning": ("lightning",),
    "megatron": ("megatron",),
    "nemo": ("lightning", "nemo"),
    "transformers": ("accelerate", "transformers"),
}


def pytest_pycollect_makemodule(module_path, parent):
    return skip_without(NEEDS.get(module_path.stem.split("_")[1], ()), module_path, parent)
