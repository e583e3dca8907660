"""A captured step, replayed, does what eager steps do. On a GPU the graph is real. On a CPU it is a tape."""

import copy
import math

import pytest
import torch

from nemo_optim import GradScaler, MegatronFusedAdam, MixedPrecisionOptimizer
from tests.support.tape import HostReadError, Tape, capture, no_host_reads
from tests.support.targets import FLOATS, assert_same, fill_grads, snapshot


class Job:
    """Scale, backward, step and update, on gradients that are new tensors each time."""

    def __init__(self, target, lr=1e-2, capturable=True, dtype="fp32"):
        torch.manual_seed(0)
        self.device = target.device
        self.params = [p for dtype in FLOATS for p in target.params((5, 3), 1100, dtype=dtype)]
        self.inputs = [torch.ones_like(param) for param in self.params]
        groups = [{"params": self.params[::2]}, {"params": self.params[1::2], "weight_decay": 0.1}]
        self.optimizer = target.adam(groups, lr=lr, max_norm=1.0, capturable=capturable, dtype=dtype)
        self.scaler = GradScaler(self.device, init_scale=8, growth_interval=2, hysteresis=2)

    def feed(self, seed, overflow=False):
        generator = torch.Generator().manual_seed(seed)
        for tensor in self.inputs:
            tensor.copy_(torch.randn(tensor.shape, generator=generator))
        if overflow:
            self.inputs[-1][-1] = math.inf

    def step(self):
        self.optimizer.zero_grad()
        loss = sum((param * x).float().sum() for param, x in zip(self.params, self.inputs, strict=True))
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def outcome(self):
        return snapshot(self.optimizer), list(self.optimizer.last_step), self.scaler.state_dict()["scale"]


def twins(target, dtype="fp32", **options):
    """An eager job and a captured one, level with each other, and the replay."""
    eager, graphed = Job(target, capturable=False, dtype=dtype), Job(target, dtype=dtype, **options)
    for job in (eager, eager, graphed):
        job.step()
    return eager, graphed, capture(graphed.step, target.device)


def advance(eager, graphed, replay, seed, overflow=False):
    eager.feed(seed, overflow)
    graphed.feed(seed, overflow)
    eager.step()
    replay()
    assert_same(graphed.outcome(), eager.outcome())
    assert bool(graphed.optimizer.last_step.skipped) == overflow


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "uint8"])
def test_replays_follow_new_gradients_learning_rates_and_overflows(triton, dtype):
    eager, graphed, replay = twins(triton, dtype)
    scales = []
    for seed, overflow in enumerate([False, True, True, False, False]):
        for job in (eager, graphed):
            job.optimizer.param_groups[seed % 2]["lr"] = 0.1 / (seed + 1)
        advance(eager, graphed, replay, seed, overflow)
        scales.append(graphed.scaler.get_scale())
    assert scales == [16, 16, 8, 8, 16]


@pytest.mark.filterwarnings("ignore:Detected call of")  # a replay never calls step()
def test_replays_follow_a_scheduler_of_learning_rate_and_betas(triton):
    eager, graphed, replay = twins(triton)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(job.optimizer, 0.1, 10) for job in (eager, graphed)]
    for seed in range(3):
        advance(eager, graphed, replay, seed)
        for schedule in schedules:
            schedule.step()


def test_replays_follow_the_callers_learning_rate_tensor(triton):
    lr = torch.tensor(1e-2, dtype=torch.float64, device=triton.device)
    eager, graphed, replay = twins(triton, lr=lr)
    lr.fill_(0.25)
    for group in eager.optimizer.param_groups:
        group["lr"] = 0.25
    advance(eager, graphed, replay, 0)
    for job in (eager, graphed):  # assignment parts one group from the tensor, and does not write to it
        job.optimizer.param_groups[0]["lr"] = 0.5
    eager.optimizer.param_groups[1]["lr"] = float(lr.mul_(0.5))
    advance(eager, graphed, replay, 1)
    assert float(lr) == 0.125


def test_replays_follow_loaded_state_and_edited_weights(triton):
    eager, graphed, replay = twins(triton)
    saved = copy.deepcopy([graphed.optimizer.state_dict(), graphed.scaler.state_dict()])
    saved[0]["param_groups"][0]["lr"] = 0.5
    advance(eager, graphed, replay, 0)
    for job in (eager, graphed):
        for param in job.params:
            param.detach().mul_(2)
        job.optimizer.load_state_dict(saved[0])
        job.scaler.load_state_dict(saved[1])
    advance(eager, graphed, replay, 1)
    assert float(graphed.optimizer.state[graphed.params[0]]["step"]) == 3


def test_eager_steps_between_replays_do_not_disturb_the_graph(triton):
    eager, graphed, replay = twins(triton)
    last_step = graphed.optimizer.last_step
    for seed in range(2):
        advance(eager, graphed, graphed.step, seed)
        graphed.optimizer.last_step = last_step
        advance(eager, graphed, replay, seed + 10)


def test_two_graphs_keep_their_own_tables(triton):
    eager, graphed, first = twins(triton)
    outcomes = {first: graphed.optimizer.last_step}
    second = capture(graphed.step, triton.device)
    eager.step()
    outcomes[second] = graphed.optimizer.last_step
    for seed, replay in enumerate([first, second, first]):
        graphed.optimizer.last_step = outcomes[replay]
        advance(eager, graphed, replay, seed)


def test_a_graph_outlives_the_table_that_it_found_uploaded(triton):
    params = triton.params(5)
    fill_grads(params)
    optimizer, static = triton.adam(params, capturable=True), params[0].grad
    optimizer.step()
    replay = capture(optimizer.step, triton.device)
    captured = optimizer.last_step
    params[0].grad = static * 2
    optimizer.step()
    static.fill_(3)
    replay()
    assert float(captured.grad_norm) == pytest.approx(45**0.5)


def test_state_is_never_made_in_a_capture(triton):
    job = Job(triton)
    job.step()
    del job.optimizer.state[job.params[0]]
    with pytest.raises(RuntimeError, match=r"state of parameter 0 of group 0.* would be made"):
        capture(job.step, job.device)


def test_captures_stop_when_the_pinned_memory_runs_out(triton):
    params = triton.params(5)
    fill_grads(params)
    optimizer, kept = triton.adam(params, capturable=True), []
    optimizer.step()

    def step():
        kept.append(params[0].grad)
        params[0].grad = params[0].grad.clone()
        optimizer.step()

    graphs = [capture(step, triton.device) for _ in range(16)]
    with pytest.raises(RuntimeError, match="Run one eager step"):
        capture(step, triton.device)
    optimizer.step()
    graphs.append(capture(step, triton.device))


@pytest.mark.parametrize(
    ("capturable", "warm", "message"),
    [(False, True, "capturable=True"), (True, False, "eager step|before the capture")],
)
def test_a_capture_that_would_freeze_or_reset_something_is_refused(triton, capturable, warm, message):
    job = Job(triton, capturable=capturable)
    if warm:
        job.step()
    with pytest.raises(RuntimeError, match=message):
        capture(job.step, job.device)


def test_a_step_reads_nothing_on_the_host(triton):
    job = Job(triton)
    job.step()
    with no_host_reads(job.device):
        job.optimizer.param_groups[0]["lr"] = 0.5
        job.step()
    assert float(job.optimizer.state[job.params[0]]["step"]) == 2


def test_the_plain_backend_steps_tensors_that_have_no_values():
    param = torch.nn.Parameter(torch.empty(5, dtype=torch.bfloat16, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer = MegatronFusedAdam([param], max_norm=1.0, capturable=True, backend="torch")
    optimizer.step()
    assert optimizer.last_step.skipped.is_meta


def test_the_check_for_host_reads_can_fail(interpreted):
    params = interpreted.params(3)
    fill_grads(params)
    optimizer = MixedPrecisionOptimizer(torch.optim.SGD(params), backend="triton")
    with pytest.raises(HostReadError), no_host_reads("cpu"):
        optimizer.step()


def test_launches_and_uploads_do_not_grow_with_the_tensors(interpreted):
    def record(optimizer):
        with Tape().recording(capturing=False) as tape:
            optimizer.step()
        copies = [dtype for func, dtype in tape.operations if func is torch.ops.aten._to_copy.default]
        return tape.launches, copies.count(torch.int64), len(tape.operations)

    records = []
    for count in (1, 30):
        params = interpreted.params(*[7] * count, dtype=torch.bfloat16)
        fill_grads(params)
        optimizer = interpreted.adam(params, max_norm=1.0, capturable=True)
        optimizer.step()
        records.append(record(optimizer))
    assert records[0] == records[1]
    assert records[0][:2] == (["measure", "decide", "update"], 0)
    params[3].grad = params[3].grad.clone()
    assert record(optimizer)[1] == 2


@pytest.mark.gpu
def test_launches_go_to_the_current_stream():
    (param,) = params = [torch.nn.Parameter(torch.zeros(1 << 20, device="cuda"))]
    optimizer, stream = MegatronFusedAdam(params, lr=1.0, betas=(0.0, 0.0)), torch.cuda.Stream()
    param.grad = torch.zeros_like(param)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1 << 30)  # a launch on any other stream would see the old gradient
        param.grad.fill_(1)
        optimizer.step()
    torch.cuda.synchronize()
    assert_same(param.detach(), torch.full_like(param, -1))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_go_to_the_tensors_device():
    params = [torch.nn.Parameter(torch.zeros(8, device=device)) for device in ("cuda:1", "cuda:0")]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = MegatronFusedAdam(params, lr=1.0)
    optimizer.step()
    assert float(optimizer.last_step.grad_norm) == 4
    torch.testing.assert_close([param.detach().cpu() for param in params], [torch.full((8,), -1.0)] * 2)
