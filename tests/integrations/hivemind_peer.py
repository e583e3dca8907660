"""One real hivemind peer on loopback, which takes its orders from a test."""

import multiprocessing
import tempfile
import threading
import time
import warnings
from functools import partial

import hivemind
import torch
from hivemind.optim.grad_averager import GradientAverager
from hivemind.utils.asyncio import _AsyncContextWrapper

import nemo_optim
from nemo_optim.integrations.hivemind import AccumulatingGradScaler, fp32_grad_averager
from tests.support.targets import CPU, FLOATS, run

PATIENCE = 120
TARGET = 10**9
"""So far off that hivemind's estimate of the time never ends a window. A test lowers it to end one."""
LOOPBACK = {
    "host_maddrs": ["/ip4/127.0.0.1/tcp/0"],
    "nat_port_map": False,
    "auto_nat": False,
    "use_relay": False,
}
INNER = {
    "fused": nemo_optim.MegatronFusedAdam,
    "torch": torch.optim.AdamW,
    "wrapped": lambda params, max_norm, **settings: nemo_optim.MixedPrecisionOptimizer(
        torch.optim.AdamW(params, **settings), max_norm
    ),
}


def warm_up():
    """Load in the nursery what every peer would otherwise load again."""
    hivemind.p2p.P2P._UNIX_SOCKET_PREFIX = f"/unix{tempfile.gettempdir()}/"
    for dtype in FLOATS:
        params = CPU.params(1, dtype=dtype)
        run(CPU.adam(params), params, [0])


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Peer:
    def __init__(self):
        # Locks made at import are shared with the nursery, so a killed peer could leave them held.
        hivemind.utils.MPFuture.reset_backend()
        _AsyncContextWrapper.EXECUTOR_LOCK = multiprocessing.Lock()

    def start(self, weights, settings, others=(), inner="fused", fp32=True, scaling=None, **options):
        self.warnings = []
        warnings.showwarning = lambda message, *_: self.warnings.append(str(message))
        warnings.simplefilter("always", UserWarning)
        self.params = [torch.nn.Parameter(weight) for weight in weights]
        self.scaler = AccumulatingGradScaler("cpu", **scaling or {})
        self.dht = hivemind.DHT(others, start=True, startup_timeout=PATIENCE, wait_timeout=30, **LOOPBACK)
        # A full group of two starts at once, and one that is slow to meet tries again until the timeout.
        pairs = {"target_group_size": 2, "request_timeout": 1.0}
        refresh = dict.fromkeys(["min_refresh_period", "max_refresh_period", "default_refresh_period"], 1e4)
        if not options.get("use_local_updates"):
            options["grad_averager_factory"] = partial(
                fp32_grad_averager if fp32 else GradientAverager, **pairs
            )
        self.optimizer = hivemind.Optimizer(
            dht=self.dht,
            run_id="test",
            params=self.params,
            optimizer=partial(INNER[inner], **settings),
            target_batch_size=TARGET,
            batch_size_per_step=1,
            matchmaking_time=1.5,
            averaging_timeout=60,
            next_chunk_timeout=20,
            averager_opts=pairs,
            tracker_opts=refresh | {"metadata_expiration": 1e4},
            **{"reuse_grad_buffers": True} | options,
        )
        self.reuse = options.get("reuse_grad_buffers", True)
        return [str(address) for address in self.dht.get_visible_maddrs()]

    def step(self, batch, last=False, batch_size=None):
        self.optimizer.tracker.target_batch_size = 1 if last else TARGET
        if not self.reuse:
            self.optimizer.zero_grad()
        inputs, wanted, size = batch
        loss = (
            torch.nn.functional.linear(inputs.to(self.params[0]), *self.params) - wanted
        ).abs().sum() * size
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer, batch_size=batch_size)
        self.scaler.update()
        return self.progress()

    def progress(self):
        """The epoch, the scale and the samples in the window."""
        samples = self.optimizer.grad_averager.local_samples_accumulated
        assert samples == self.optimizer.local_progress.samples_accumulated
        return self.optimizer.local_epoch, self.scaler.get_scale(), samples

    def await_swarm(self, peers, epoch):
        """Ask for the swarm's progress until it is this. A peer asks at no other time, so nothing races."""
        tracker = self.optimizer.tracker

        def fetched():
            with tracker.pause_updates():
                tracker.fetched_global_progress_this_epoch.clear()
                tracker.global_progress.next_fetch_time = 0
                tracker.global_state_updated.set()
            assert tracker.fetched_global_progress_this_epoch.wait(PATIENCE)
            return (tracker.global_progress.num_peers, tracker.global_epoch) == (peers, epoch)

        wait_until(fetched)

    def await_state_on_offer(self, peers):
        key = "test_state_averager.all_averagers"
        wait_until(lambda: len((self.dht.get(key, latest=True) or [()])[0]) >= peers)

    def finish(self):
        """Wait for what runs in the background, and describe the state."""
        self.optimizer.state_averager.step(wait_for_delayed_updates=True)
        inner = self.optimizer.opt
        return {
            "model": [param.detach() for param in self.params],
            "stepped": [param.detach() for param in inner.param_groups[0]["params"]],
            "state": inner.state_dict()["state"],
            "last_step": tuple(getattr(inner, "last_step", ())),
        }

    def hold_next_step(self, where):
        """Stop the background thread in the optimizer's step, or before it reads the averaged gradients."""
        self.arrived, self.go = threading.Event(), threading.Event()

        def hold(*_):
            self.arrived.set()
            assert self.go.wait(PATIENCE)

        if where == "step":
            self.optimizer.opt.register_step_pre_hook(hold)
        else:
            self.optimizer.state_averager.step_executor.submit(hold)

    def await_hold(self):
        assert self.arrived.wait(PATIENCE)

    def release(self):
        self.go.set()

    def cancel_averaging(self):
        assert self.optimizer.scheduled_grads.cancel()

    def set_scale(self, scale):
        self.scaler.update(scale)
        return self.progress()

    def keep_state_private(self):
        self.optimizer.state_averager.allow_state_sharing = False

    def warned(self):
        return self.warnings

    def use_the_plain_scaler(self):
        self.scaler = nemo_optim.AccumulatingGradScaler("cpu")

    def reload(self):
        """Through hivemind's own state dict, which adds a key to the optimizer's."""
        saved = self.optimizer.state_dict()
        self.optimizer.opt.state.clear()
        self.optimizer.load_state_dict(saved)

    def execute(self, code, expression):
        exec(code, names := {"__name__": "__main__"})
        return eval(expression, names)
