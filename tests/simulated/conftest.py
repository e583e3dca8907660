from tests.support.needs import skip_without

NEEDS = {
    "test_trainer": ("nemo", "megatron", "hydra"),
    "test_accelerate_fsdp": ("accelerate", "transformers"),
    "test_lightning_fsdp": ("lightning",),
    "test_examples": ("accelerate", "lightning", "nemo", "transformers"),
}


def pytest_pycollect_makemodule(module_path, parent):
    return skip_without(NEEDS.get(module_path.stem, ()), module_path, parent)
