"""The FSDP modes of Accelerate and of Transformers' Trainer, which they offer only on GPUs."""

import math

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, GradScalerKwargs, ParallelismConfig

from nemo_optim import DistributedFusedAdam, MegatronFusedAdam
from nemo_optim.integrations.accelerate import AcceleratedOptimizer
from tests.integrations.accelerate_jobs import launched
from tests.support.meshes import (
    MAX_NORM,
    OPTIMIZERS,
    SETTINGS,
    Net,
    Reference,
    Run,
    fsdp2,
    net,
    tokens,
    within_1e5,
)
from tests.support.targets import assert_same

pytestmark = pytest.mark.simulated
SCALE = 256.0


def fsdp_accelerator(plugin=None, **options):
    wrap = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["Block"]}
    return Accelerator(
        fsdp_plugin=FullyShardedDataParallelPlugin(**{"fsdp_version": 2} | wrap | (plugin or {})),
        kwargs_handlers=[GradScalerKwargs(init_scale=SCALE)],
        **options,
    )


class Job(Run):
    """Accelerate's usual loop. Without the wrapper, the optimizer's own `max_norm` clips."""

    def __init__(self, kind, wrapped=True, dtype=torch.float32, seed=0, model_first=False, **options):
        self.accelerator, model = fsdp_accelerator(**options), net(dtype, seed)
        if model_first:
            model = self.accelerator.prepare(model)
        self.device, self.data_group, self.wrapped = self.accelerator.device, dist.group.WORLD, wrapped
        self.optimizer = OPTIMIZERS[kind](model.parameters(), max_norm=0 if wrapped else MAX_NORM)
        outer = AcceleratedOptimizer(self.optimizer, self.accelerator) if wrapped else self.optimizer
        self.model, self.prepared = self.accelerator.prepare(model, outer)

    def step(self, *seeds, before_clip=lambda: None):
        for seed in seeds:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.loss(seed))
                if self.accelerator.sync_gradients:
                    before_clip()
                    if self.wrapped:
                        self.norm = self.accelerator.clip_grad_norm_(self.model.parameters(), MAX_NORM)
                self.prepared.step()
                self.prepared.zero_grad()

    def check_overflow(self, *seeds):
        before = self.snapshot()
        self.step(*seeds, before_clip=self.poison)
        assert self.optimizer.last_step.skipped
        assert self.accelerator.optimizer_step_was_skipped or not self.wrapped
        assert_same(self.snapshot(), before)


@launched()
def accumulate_clip_and_skip(kind, wrapped, options):
    if "dp_replicate_size" in options:
        options = {"parallelism_config": ParallelismConfig(**options)}
    job = Job(kind, wrapped, gradient_accumulation_steps=2, **options)
    reference = Reference(job)
    for seeds in [(0, 1), (2, 3)]:
        job.step(*seeds)
        reference.step(*seeds)
        reference.check()
        if wrapped:
            within_1e5(job.norm, reference.norm)
        if 0 in seeds:
            job.check_overflow(4, 5)


@pytest.mark.parametrize(
    ("size", "kind", "wrapped", "options"),
    [
        (2, "fused", True, {"model_first": True}),
        (2, "wrapped", True, {"plugin": {"cpu_offload": True}}),
        (2, "fused", True, {"plugin": {"ignored_modules": "gate"}}),
        (4, "fused", True, {"dp_replicate_size": 2, "dp_shard_size": 2}),
        (2, "fused", False, {}),
        (2, "fused", False, {"plugin": {"fsdp_version": 1, "use_orig_params": True}}),
    ],
    ids=["model first", "offload", "ignored", "hsdp", "bare", "bare fsdp1"],
)
def test_a_loop_follows_one_process(ranks, size, kind, wrapped, options):
    ranks.run_on_simulated_cuda(size, accumulate_clip_and_skip, kind, wrapped, options)


@launched()
def scale_the_loss(wrapped):
    job = Job("fused", wrapped, mixed_precision="fp16")
    reference = Reference(job)
    for scale in (SCALE, SCALE / 2):
        job.step(0, before_clip=lambda scale=scale: reference.step(grads=job.gradients(), scale=scale))
        reference.check()
        if scale == SCALE:
            job.check_overflow(1)
    return job.accelerator.scaler.get_scale()


@pytest.mark.parametrize("wrapped", [True, False])
def test_an_overflow_in_one_shard_lowers_every_ranks_scale(ranks, wrapped):
    assert ranks.run_on_simulated_cuda(2, scale_the_loss, wrapped) == [SCALE / 2] * 2


def save_and_resume(kind, wrapped, form, folder):
    outcomes = []
    for resumes in (False, True):
        with launched():
            job = Job(kind, wrapped, torch.bfloat16, seed=int(resumes), plugin={"state_dict_type": form})
            if resumes:
                job.accelerator.load_state(folder)
            else:
                job.step(0)
                job.accelerator.save_state(folder)
            job.step(1)
            outcomes.append(job.snapshot())
    assert_same(*outcomes)
    assert outcomes[0][1]["embed.weight"]["step"] == 2


@pytest.mark.parametrize(
    ("kind", "wrapped", "form"),
    [
        ("fused", True, "SHARDED_STATE_DICT"),
        ("wrapped", True, "SHARDED_STATE_DICT"),
        ("fused", False, "FULL_STATE_DICT"),
    ],
)
def test_bf16_resumes_exactly(ranks, tmp_path, kind, wrapped, form):
    ranks.run_on_simulated_cuda(2, save_and_resume, kind, wrapped, form, str(tmp_path))


def refuse():
    def wrap(accelerator, model=None, kind=MegatronFusedAdam, **options):
        return AcceleratedOptimizer(kind((model or net().cuda()).parameters(), **options), accelerator)

    with launched(), pytest.raises(ValueError, match="FSDP1 mode"):
        wrap(fsdp_accelerator({"fsdp_version": 1}))
    with launched(), pytest.raises(ValueError, match="parallelism_config"):
        wrap(Accelerator(parallelism_config=ParallelismConfig(tp_size=2)))
    with launched(), pytest.raises(ValueError, match="not in its FSDP2 mode"):
        wrap(Accelerator(), fsdp2(net().cuda(), "cuda")[0])
    with launched():
        accelerator, model = fsdp_accelerator(), net()
        with pytest.raises(ValueError, match="DistributedFusedAdam shards"):
            wrap(accelerator, kind=DistributedFusedAdam)
        with pytest.raises(ValueError, match="ranks hold different parts"):
            wrap(accelerator, model_parallel_group=dist.group.WORLD)
        optimizer = wrap(accelerator, model)
        with pytest.raises(ValueError, match="Pass both to one call"):
            accelerator.prepare(model)
        model(tokens(0)).backward()
        optimizer.optimizer.step()
        with pytest.raises(ValueError, match="has state already"):
            accelerator.prepare(model, optimizer)
    with launched():
        accelerator, model = fsdp_accelerator(), net().cuda()
        model, optimizer = accelerator.prepare(model, DistributedFusedAdam(model.parameters()))
        accelerator.backward(model(tokens(0).cuda()))
        with pytest.raises(ValueError, match="DistributedFusedAdam"):
            optimizer.step()


@launched()
def prepare_a_sharded_model_with_a_bare_optimizer():
    """`gate` has one row, so the second rank has two empty shards."""
    job = Job("fused", wrapped=False, model_first=True)
    if dist.get_rank():
        with pytest.raises(ValueError, match=r"listed twice.*in one call"):
            job.optimizer.step()


def test_empty_shards_that_accelerate_has_mixed_up_are_refused(ranks):
    ranks.run_on_simulated_cuda(2, prepare_a_sharded_model_with_a_bare_optimizer)


def test_what_cannot_work_is_refused(ranks):
    ranks.run_on_simulated_cuda(2, refuse)


class ForTrainer(Net):
    calls, poisoned_call = 0, None

    def forward(self, rows):
        self.calls += 1
        loss = super().forward(rows)
        return {"loss": loss * math.inf if self.calls == self.poisoned_call else loss}


class TrainerJob(Run):
    """Step N takes the batch `tokens(N)`, divided between the ranks."""

    def __init__(self, folder, wrapped, seed=0):
        from transformers import Trainer, TrainingArguments

        settings = TrainingArguments(
            folder,
            fsdp=True,
            fsdp_config={"version": 2, "transformer_layer_cls_to_wrap": "Block"},
            num_train_epochs=1,
            per_device_train_batch_size=6,
            train_sampling_strategy="sequential",
            lr_scheduler_type="constant",
            max_grad_norm=MAX_NORM,
            save_steps=2,
            logging_steps=1,
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        torch.manual_seed(seed)
        self.model, data = ForTrainer(), [{"rows": row} for step in range(3) for row in tokens(step)]
        self.optimizer = MegatronFusedAdam(self.model.parameters(), **SETTINGS)
        self.trainer = trainer = Trainer(self.model, settings, train_dataset=data)
        trainer.optimizer = self.optimizer
        if wrapped:
            trainer.optimizer = AcceleratedOptimizer(self.optimizer, trainer.accelerator)

    def logged_norms(self):
        return [entry["grad_norm"] for entry in self.trainer.state.log_history if "grad_norm" in entry]


def train_and_resume(folder, wrapped):
    with launched():
        job = TrainerJob(folder, wrapped)
        reference = Reference(job)
        job.model.poisoned_call = 2 * dist.get_rank()
        job.trainer.train()
        assert not math.isfinite(job.logged_norms()[1])
        assert job.trainer.lr_scheduler.last_epoch == (2 if wrapped else 3)
        for step in (0, 2):
            reference.step(step)
            within_1e5(torch.tensor(job.logged_norms()[step]), reference.norm)
        if not wrapped:  # The Trainer has clipped before the step.
            reference.norm *= MAX_NORM / (reference.norm + 1e-6)
        reference.check()
        straight = job.snapshot()
    with launched():
        job = TrainerJob(folder, wrapped, seed=1)
        job.trainer.train(f"{folder}/checkpoint-2")
        assert job.model.calls == 1
        assert_same(job.snapshot(), straight)


@pytest.mark.parametrize("wrapped", [True, False])
def test_the_trainer_follows_one_process_and_resumes(ranks, tmp_path, wrapped):
    ranks.run_on_simulated_cuda(2, train_and_resume, str(tmp_path), wrapped)


@launched()
def ignore_a_module_in_the_trainer(folder):
    job = TrainerJob(folder, wrapped=True)
    job.trainer.accelerator.state.fsdp_plugin.ignored_modules = [job.model.gate]
    with pytest.raises(ValueError, match="FSDP2 ignores"):
        job.trainer.train()


def test_the_trainers_own_clip_is_refused(ranks, tmp_path):
    ranks.run_on_simulated_cuda(2, ignore_a_module_in_the_trainer, str(tmp_path))
