"""A stopped run goes on exactly, and a checkpoint moves between layouts and optimizers."""

import resource
import signal

import pytest
import torch
import torch.distributed as dist

from nemo_optim.checkpoint.dcp import split_into_chunks
from nemo_optim.training.errors import TrainingError
from tests.support.targets import assert_same
from tests.training.checkpoints.jobs import (
    FUSED,
    SHARDED,
    configure,
    metrics,
    newest,
    run_job,
    save_again,
    tensors,
    write_text,
)
from tests.training.small import Layout

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
DROPOUT = ("model.hidden_dropout=0.1", "model.attention_dropout=0.1")
# Of the six steps, some overflow, and the scale grows again after the stop.
FP16 = ("trainer.precision=16", "scaler.init_scale=524288", "scaler.growth_interval=2")
PRECISIONS = {"fp32": ("trainer.precision=32",), "bf16": ("trainer.precision=bf16",), "fp16": FP16}
TP_DP = Layout(tensor=2, data=2, sequence=True)


@pytest.fixture
def recipe(tmp_path):
    """An epoch is 21 samples, so step 3 ends in the middle of the second."""
    shape = ("model.num_layers=2", "model.micro_batch_size=2", "model.global_batch_size=12")
    return (
        *shape,
        f"data.path='{write_text(tmp_path / 'text.txt')}'",
        "trainer.max_steps=6",
        "trainer.limit_val_batches=1",
    )


def check_exact_resume(ranks, tmp_path, layout, *overrides):
    straight, stopped = (
        configure(tmp_path / name, layout, *DROPOUT, *overrides) for name in ("straight", "stopped")
    )
    ranks.run(layout.size, run_job, straight)
    assert [number for number, _ in ranks.run(layout.size, run_job, stopped, 3)] == [
        signal.SIGUSR1
    ] * layout.size
    assert [path.name for path in (tmp_path / "stopped/checkpoints").iterdir()] == ["step_00000003"]
    assert "resumed     after step 3" in ranks.run(layout.size, run_job, stopped)[0][1]
    assert metrics(tmp_path / "stopped") == metrics(tmp_path / "straight")
    assert_same(*(tensors(newest(tmp_path / name), without="optimizer/") for name in ("stopped", "straight")))
    return metrics(tmp_path / "straight")


@pytest.mark.parametrize("layout", [Layout(), TP_DP], ids=str)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("optim", [FUSED, SHARDED], ids=["fused", "sharded"])
def test_resuming_is_exact(ranks, tmp_path, recipe, optim, precision, layout):
    rows = check_exact_resume(ranks, tmp_path, layout, *recipe, *optim, *PRECISIONS[precision])
    assert {row["skipped"] for row in rows} == ({True, False} if precision == "fp16" else {False})


@pytest.mark.parametrize(
    ("layout", "overrides"),
    [
        (Layout(pipeline=2, data=2), (*SHARDED, "optim.dtype=bf16", "optim.overlap_param_sync=true")),
        (Layout(data=2), (*SHARDED, "optim.distributed_size=1", "optim.offload_fraction=0.5")),
        (Layout(), (*FUSED, "optim.capturable=true")),
        (Layout(pipeline=2), ("optim=adamw",)),
        (Layout(), ("optim=adafactor",)),
        (Layout(), ("optim=adan",)),
    ],
    ids=str,
)
def test_resuming_is_exact_with_other_options_and_optimizers(ranks, tmp_path, recipe, layout, overrides):
    check_exact_resume(ranks, tmp_path, layout, *recipe, *overrides, "trainer.precision=bf16")


@pytest.mark.parametrize(("precision", "tolerance"), [("32", 1e-5), ("bf16", 1e-3)])
def test_a_checkpoint_moves_between_layouts_and_optimizers(ranks, tmp_path, recipe, precision, tolerance):
    recipe = (*recipe, f"trainer.precision={precision}", "optim.lr=1e-2")
    first = configure(tmp_path / "first", TP_DP, *recipe, *SHARDED)
    ranks.run(4, run_job, first, 3)
    source = original = newest(tmp_path / "first")
    ranks.run(4, run_job, first)
    assert {key.partition("/")[0] for key in tensors(original)} >= {"weight", "exp_avg", "exp_avg_sq", "step"}
    assert tensors(original)["exp_avg/decoder.layers.1.mlp.linear_fc1.weight"].shape == (128, 32)
    other_form = (*SHARDED, "optim.store_param_remainders=false")
    for layout, optim in [(Layout(pipeline=2), FUSED), (Layout(data=3), other_form), (Layout(), FUSED)]:
        config = configure(folder := tmp_path / str(layout), layout, *recipe, *optim)
        ranks.run(layout.size, save_again, config, source)
        source = newest(folder)
        assert_same(tensors(source), tensors(original))
        ranks.run(layout.size, run_job, config)
        losses = [[row["loss"] for row in metrics(run)[-3:]] for run in (folder, tmp_path / "first")]
        assert losses[0] == pytest.approx(losses[1], rel=tolerance)


def test_each_rank_writes_its_own_part(ranks, tmp_path, recipe):
    ranks.run(2, run_job, configure(tmp_path / "run", Layout(data=2), *recipe, *FUSED), 1)
    sizes = [path.stat().st_size for path in newest(tmp_path / "run").glob("*.distcp")]
    assert len(sizes) == 2
    assert min(sizes) > 0.8 * max(sizes)


def run_out_of_room(config):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        with pytest.raises(TrainingError) as caught:
            run_job(config)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return str(caught.value)


def test_a_write_that_fails_on_one_rank_stops_all_and_harms_nothing(ranks, tmp_path, recipe):
    saving = ("checkpoint.every_n_steps=1", "checkpoint.keep=1")
    config = configure(folder := tmp_path / "run", Layout(data=2), *recipe, *saving)
    ranks.run(2, run_job, config, 1)
    for message in ranks.run(2, run_out_of_room, config):
        assert "step 2 could not be saved" in message
        assert "on rank 1: File too large" in message
    assert len(metrics(folder)) == 3
    assert "after step 1" in ranks.run(2, run_job, config)[0][1]
    assert [row["step"] for row in metrics(folder)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 3, 2)])
def test_any_run_of_elements_is_cut_into_the_right_chunks(shape):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    for start in range(whole.numel()):
        for stop in range(start + 1, whole.numel() + 1):
            found = list(split_into_chunks(shape, start, whole.view(-1)[start:stop]))
            assert sum(chunk.numel() for _, chunk in found) == stop - start
            for offset, chunk in found:
                assert_same(
                    chunk, whole[tuple(slice(c, c + n) for c, n in zip(offset, chunk.shape, strict=True))]
                )
