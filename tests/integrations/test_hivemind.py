"""Real hivemind peers against torch's Adam in float64."""

import re
import time
import warnings
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.integrations.hivemind_nursery import PATIENCE, Nursery
from tests.support.oracle import Oracle, close, master_of
from tests.support.targets import CPU, assert_same

# With the usual eps, Adam would blow up the rounding of an average that cancels to nearly zero.
SETTINGS = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "max_norm": 0.5}
SCALING = {"init_scale": 1024, "growth_interval": 1}
OVERFLOW = (torch.ones(3), torch.zeros(5), torch.inf)
DELAYED = {"offload_optimizer": True, "delay_optimizer_step": True}


@pytest.fixture(scope="module")
def nursery():
    nursery = Nursery()
    yield nursery
    nursery.close()


@pytest.fixture
def swarm(nursery):
    yield nursery
    print(nursery.kill_peers())  # hivemind only logs what fails in the background


class OracleMismatchError(AssertionError):
    """A peer's norm, moments or weights are not the oracle's."""


def despite_lost_messages(test):
    """Start again if the oracle disagrees and hivemind has logged that it lost part of a round.

    That can happen on a busy machine, even on loopback. Any other failure ends the test at once.
    """

    @wraps(test)
    def attempts(swarm, **arguments):
        for _ in range(2):
            try:
                return test(swarm, **arguments)
            except OracleMismatchError:
                print(log := swarm.kill_peers())
                if not re.search(r"(Averaging|Reducer): received [\d.]+%", log):
                    raise
                warnings.warn("hivemind lost a message, so the test starts again", stacklevel=1)
                torch.manual_seed(0)
        return test(swarm, **arguments)

    return attempts


def batch(size=1.0):
    """For a linear model with an L1 loss, whose gradients are then eighths and add up exactly in 16 bits."""
    return torch.randint(-8, 9, (3,)) / 8, torch.randn(5), size


class Reference:
    def __init__(self, dtype, settings=SETTINGS):
        self.params = CPU.params((5, 3), 5, dtype=dtype)
        self.weights = [param.detach() for param in self.params]
        self.oracle = Oracle(CPU.adam(self.params, **settings), settings.get("max_norm", 0.0))
        self.step([[batch(0.0)]])  # as hivemind does, to make the state

    def step(self, windows, samples=(1,)):
        """On the mean of each peer's window, weighted by its count of samples."""
        weight, bias = (copy.to(self.params[0].dtype) for copy in self.oracle.copies.values())
        grads = [torch.zeros(param.shape, dtype=torch.float64) for param in self.params]
        for window, count in zip(windows, samples, strict=True):
            for inputs, wanted, size in window:
                signs = (torch.nn.functional.linear(inputs.to(weight), weight, bias) - wanted).sign().double()
                signs *= size / len(window) * count / sum(samples)
                grads[0] += signs.outer(inputs.double())
                grads[1] += signs
        self.oracle.step(gradient=dict(zip(self.params, grads, strict=True)).get)

    def check(self, found):
        pairs = [(found["last_step"][0], self.oracle.norm)] if found["last_step"] else []
        for index, copy in enumerate(self.oracle.copies.values()):
            state, expected = found["state"][index], self.oracle.adam.state[copy]
            assert float(state["step"]) == float(expected["step"])
            master, weight = master_of(found["stepped"][index], state), found["model"][index]
            assert_same(weight, master.to(weight.dtype))
            pairs += [(master, copy), *((state[key], expected[key]) for key in ("exp_avg", "exp_avg_sq"))]
        try:
            for pair in pairs:
                close(*pair)
        except AssertionError as error:
            raise OracleMismatchError(*error.args) from error


def form_swarm(peers, reference, **options):
    address = peers[0]("start", reference.weights, SETTINGS, scaling=SCALING, **options)
    assert all(each.startswith("/ip4/127.0.0.1/") for each in address)
    peers[1]("start", reference.weights, SETTINGS, address, scaling=SCALING, **options)
    return address


def together(peers, method, *columns):
    for peer, *args in zip(peers, *columns, strict=True):
        peer.send(method, *args)
    return [peer.result() for peer in peers]


def start_window(peers, epoch):
    windows = [[batch(), batch()] for _ in peers]
    together(peers, "step", [window[0] for window in windows])
    if epoch == 0:  # a peer is heard of once it has samples
        together(peers, "await_swarm", [2, 2], [0, 0])
    together(peers, "step", [window[1] for window in windows])
    return windows


def end_window(peers, windows, reference):
    """The second peer's last batch counts as five samples, so that the two weigh differently."""
    last = [batch(), batch()]
    progress = together(peers, "step", last, [True, True], [None, 5])
    samples = [len(windows[0]) + 1, len(windows[1]) + 5]
    reference.step([[*window, end] for window, end in zip(windows, last, strict=True)], samples)
    return progress


@pytest.mark.filterwarnings("ignore:hivemind lost a message")
@pytest.mark.parametrize(
    ("error", "log", "attempts"),
    [
        (OracleMismatchError, "Averaging: received 50.0%", 3),
        (OracleMismatchError, "", 1),
        (AssertionError, "Averaging: received 50.0%", 1),
    ],
)
def test_only_a_mismatch_after_a_lost_message_is_tried_again(error, log, attempts):
    calls = []

    @despite_lost_messages
    def failing(swarm):
        calls.append(swarm)
        raise error

    with pytest.raises(error):
        failing(SimpleNamespace(kill_peers=lambda: log))
    assert len(calls) == attempts


@pytest.mark.parametrize("offload", [False, True])
@despite_lost_messages
def test_two_peers_train_in_fp16_through_an_overflow_and_a_third_joins(swarm, offload):
    reference, (first, second, late) = Reference(torch.float16), [swarm.fork() for _ in range(3)]
    peers = [first, second]
    address = form_swarm(peers, reference, offload_optimizer=offload)

    assert end_window(peers, start_window(peers, 0), reference) == [(1, 2048, 0)] * 2
    for found in together(peers, "finish"):
        reference.check(found)

    windows = start_window(peers, 1)
    assert second("step", batch(1000.0)) == (1, 1024, 0)  # finite, but not in fp16 at this scale
    windows[1] = [batch()]
    assert second("step", windows[1][0]) == (1, 1024, 1)
    assert end_window(peers, windows, reference) == [(2, 4096, 0), (2, 2048, 0)]
    states = together(peers, "finish")
    for found in states:
        reference.check(found)
        assert ("master" in found["state"][0]) is not offload
    second("keep_state_private")  # hivemind's average can differ in the last bit between peers

    strange = [torch.randn_like(weight) for weight in reference.weights]
    late("start", strange, SETTINGS | {"lr": 1.0}, address, scaling=SCALING, offload_optimizer=offload)
    late("await_swarm", 2, 2)
    late("await_state_on_offer", 3)
    assert late("step", batch()) == (2, 1024, 0)  # its first step finds it behind, and loads
    assert_same(late("finish") | {"last_step": None}, states[0] | {"last_step": None})

    peers = [first, late]
    assert end_window(peers, start_window(peers, 2), reference) == [(3, 8192, 0), (3, 2048, 0)]
    for found in together(peers, "finish"):
        reference.check(found)
    assert not any(together([first, second, late], "warned"))


@pytest.mark.parametrize(
    ("options", "where", "cancelled"),
    [
        ({}, "step", False),
        ({"delay_grad_averaging": True}, "start", False),
        ({"delay_grad_averaging": True}, "start", True),
    ],
    ids=["delayed-step", "delayed-averaging", "failed-averaging"],
)
@despite_lost_messages
def test_an_overflow_does_not_disturb_a_delayed_step(swarm, options, where, cancelled):
    reference, peers = Reference(torch.float16), [swarm.fork(), swarm.fork()]
    form_swarm(peers, reference, average_state_every=100, **DELAYED, **options)
    windows, peer = start_window(peers, 0), peers[0]
    peer("hold_next_step", where)
    if cancelled:  # the other peer never comes, so this one falls back on its own window
        peer("step", last := batch(), last=True)
        peer("cancel_averaging")
        reference.step([[*windows[0], last]])
    else:
        end_window(peers, windows, reference)
    peer("await_hold")
    progress = [peer("step", each) for each in (batch(), OVERFLOW, batch())]
    assert progress == [(1, 2048, 1), (1, 1024, 0), (1, 1024, 1)]
    peer("release")
    reference.check(peer("finish"))
    assert peer("step", batch()) == (1, 1024, 2)


@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        (torch.float16, 2.0**-28, {"offload_optimizer": False}),
        (torch.float16, 2.0**-28, {"offload_optimizer": False, "inner": "wrapped"}),
        (torch.float32, 1.0, {"offload_optimizer": False, "inner": "torch", "fp32": False}),
        (torch.float32, 1.0, {"reuse_grad_buffers": False, "fp32": False}),
    ],
    ids=["tiny-fp16", "wrapped", "torch", "own-accumulators"],
)
def test_a_peer_alone(swarm, dtype, size, options):
    settings = {k: v for k, v in SETTINGS.items() if (k, options.get("inner")) != ("max_norm", "torch")}
    reference, peer = Reference(dtype, settings), swarm.fork()
    peer("start", reference.weights, settings, **{"scaling": {"init_scale": 1024 / size}} | options)
    for epoch in (1, 2):
        window = [batch(size) for _ in range(4)]
        samples = [peer("step", each)[2] for each in (batch(size), OVERFLOW, *window[:-1])]
        assert samples == [1, 0, 1, 2, 3]
        assert peer("step", window[-1], last=True)[0] == epoch
        reference.step([window])
        peer("reload")
        reference.check(peer("finish"))
    assert not peer("warned")


def test_bf16_with_scaling_off_and_a_late_peer_that_loads_remainders(swarm):
    reference, first, late = Reference(torch.bfloat16), swarm.fork(), swarm.fork()
    options = {"offload_optimizer": False, "scaling": {"enabled": False}}
    address = first("start", reference.weights, SETTINGS, **options)
    assert [first("step", each) for each in (batch(), OVERFLOW)] == [(0, 1, 1), (0, 1, 0)]
    first("step", only := batch(), last=True)
    reference.step([[only]])
    reference.check(state := first("finish"))
    assert state["state"][0]["remainder"].any()
    late("start", Reference(torch.bfloat16).weights, SETTINGS, address, **options)
    first("step", batch())
    late("await_swarm", 1, 1)
    late("await_state_on_offer", 2)
    late("step", batch())
    assert_same(late("finish") | {"last_step": None}, state | {"last_step": None})


def test_an_average_that_is_not_finite_is_skipped(swarm):
    """Without reuse_grad_buffers, hivemind's own fp16 sum overflows where no `.grad` did."""
    reference, peer, twice = Reference(torch.float16), swarm.fork(), batch()
    peer("start", reference.weights, SETTINGS, scaling={"init_scale": 2**15}, reuse_grad_buffers=False)
    assert [peer("step", twice, last) for last in (False, True)] == [(0, 2**15, 1), (1, 2**14, 0)]
    found = peer("finish")
    assert found["last_step"][1]
    reference.check(found | {"last_step": None})


def test_discards_that_hivemind_does_not_see_coming_and_its_fp16_buffers(swarm):
    reference, peer = Reference(torch.float16), swarm.fork()
    scaling = {"init_scale": 1024, "hysteresis": 2}
    peer("start", reference.weights, SETTINGS, scaling=scaling, fp32=False, offload_optimizer=False)
    assert [peer("step", each) for each in (batch(), OVERFLOW, batch())][1:] == [(0, 1024, 0), (0, 1024, 1)]
    assert peer("set_scale", 64.0) == (0, 64, 0)
    for _ in range(2):
        window = [batch(), batch()]
        peer("step", window[0]), peer("step", window[1], last=True)
        reference.step([window])
    reference.check(peer("finish"))
    discarded, rounded = peer("warned")
    assert "discarded" in discarded
    assert "fp32_grad_averager" in rounded


def test_mistakes_name_their_fix(swarm):
    peer = swarm.fork()
    peer(
        "start", Reference(torch.float32).weights, SETTINGS, use_local_updates=True, reuse_grad_buffers=False
    )
    with pytest.raises(AssertionError, match=r"ValueError: With use_local_updates.*nemo_optim\.GradScaler"):
        peer("step", batch())
    peer("use_the_plain_scaler")
    with pytest.raises(AssertionError, match=r"TypeError: .*from nemo_optim\.integrations\.hivemind"):
        peer("step", batch())
    with pytest.raises(AssertionError, match=r"TypeError: .*Leave process_group out"):
        peer(
            "execute",
            "from nemo_optim.integrations.hivemind import *",
            "AccumulatingGradScaler(process_group=1)",
        )


def test_the_example_in_the_manual(swarm):
    page = (Path(__file__).parents[2] / "docs/hivemind.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert all(f"{name}=False" in code for name in ("nat_port_map", "auto_nat", "use_relay"))
    assert 'host_maddrs=["/ip4/127.0.0.1/tcp/0"]' in code
    epoch, norm, steps = swarm.fork()(
        "execute",
        code,
        "optimizer.local_epoch, optimizer.opt.last_step.grad_norm, optimizer.opt.state_dict()",
    )
    assert 0 < norm < torch.inf
    assert epoch == 3 == steps["state"][0]["step"] - 1


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="reads /proc")
def test_nothing_outlives_a_peer(swarm):
    def descendants(pid):
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        return [
            pid,
            *(each for path in lists for child in path.read_text().split() for each in descendants(child)),
        ]

    def running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
        except OSError:
            return False

    peer = swarm.fork()
    peer("start", Reference(torch.float32).weights, SETTINGS)
    family = descendants(peer.pid)
    assert len(family) >= 5  # the peer, the DHT, its daemon and two averagers
    swarm.kill_peers()
    deadline = time.monotonic() + PATIENCE
    while any(map(running, family)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
