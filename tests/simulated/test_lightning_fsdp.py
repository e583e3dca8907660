"""Lightning's ModelParallelStrategy, and its FSDP1 strategy, which it offers only on GPUs."""

import pytest
from lightning.pytorch.strategies import FSDPStrategy

from tests.integrations.lightning_support import tidy
from tests.integrations.test_lightning_fsdp import Checked, fit, follow_one_process
from tests.support.meshes import LAYOUTS, MAX_NORM

pytestmark = pytest.mark.simulated


def test_the_model_parallel_strategy_follows_one_process(ranks):
    ranks.run_on_simulated_cuda(2, follow_one_process, "fused", "bf16-true", (2, 1), False, "cuda")


class UnderFsdp1(Checked):
    def configure_model(self):
        self.net, self.run.data_group = LAYOUTS["fsdp1 orig"](self.net, "cuda")


@tidy()
def train_under_fsdp1():
    with pytest.raises(TypeError, match="FSDP strategy can only work with the `FSDPPrecision`"):
        fit(UnderFsdp1("fused"), "32-true", strategy=FSDPStrategy(), accelerator="cuda")
    model = UnderFsdp1("fused", max_norm=MAX_NORM)
    fit(model, "32-true", strategy=FSDPStrategy(), accelerator="cuda")
    assert model.checked == 3


def test_fsdp1_takes_the_optimizer_but_not_the_plugin(ranks):
    ranks.run_on_simulated_cuda(2, train_under_fsdp1)
