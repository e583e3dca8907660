"""Real processes over gloo, on loopback, that are reused from test to test."""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from contextlib import chdir, nullcontext
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from nemo_optim.parallel.network import loopback
from tests.support.simulated_cuda import simulated_cuda

PATIENCE = 240
ROOT = Path(__file__).parents[2]


class Ranks:
    def __init__(self, frameworks):
        """Ranks are forked from a server that has imported torch, and with `frameworks` also NeMo."""
        self._workers = []
        # On a GPU, an import may initialize CUDA, which a forked process could then not use.
        if not torch.cuda.is_available():
            modules = ["kernels", "frameworks"] if frameworks else ["kernels"]
            forkserver.set_forkserver_preload([f"tests.support.preload.{name}" for name in modules])
        with chdir(ROOT):  # The server imports from its working directory, and ignores our `sys.path`.
            forkserver.ensure_running()

    def run(self, size, function, *args, backend="gloo"):
        """Call a module-level function on each rank of a new world. Returns the results in order of rank."""
        return self._run(size, function, args, backend, simulated=False)

    def run_on_simulated_cuda(self, size, function, *args, backend="nccl"):
        """As `run`, with a simulated GPU for each rank as its current device. Tensors return as the CPU's."""
        return self._run(size, function, args, backend, simulated=True)

    def _run(self, size, function, args, backend, simulated):
        context = multiprocessing.get_context("forkserver")
        while len(self._workers) < size:
            near, far = context.Pipe()
            process = context.Process(target=_serve, args=(far,))
            process.start()
            far.close()
            self._workers.append((process, near))
        pipes, results = [pipe for _, pipe in self._workers[:size]], {}
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank, pipe in enumerate(pipes):
                    job = (rank, size, Path(folder, "store"), function, args, backend, simulated)
                    pipe.send_bytes(pickle.dumps(job))
                while waiting := [pipe for pipe in pipes if pipe not in results]:
                    ready = wait(waiting, PATIENCE)
                    assert ready, f"ranks {list(map(pipes.index, waiting))} hang"
                    for pipe in ready:
                        failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                        assert not failure, f"rank {pipes.index(pipe)} of {size} failed:\n{failure}"
            except BaseException:
                self.close()  # the others may be stuck in a collective
                raise
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []


def _serve(pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback()
    torch.set_num_threads(1)
    np.random.seed()  # or all ranks would draw the same numbers
    gc.freeze()  # or the collector would copy all of the server's pages
    while True:
        try:
            job = pipe.recv_bytes()
        except EOFError:
            return
        try:
            reply = pickle.dumps((None, _call(*pickle.loads(job))))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


def _call(rank, size, path, function, args, backend, simulated):
    store, timeout = dist.FileStore(str(path), size), timedelta(seconds=120)
    with simulated_cuda(size) if simulated else nullcontext():
        if simulated or backend == "nccl":
            torch.cuda.set_device(rank)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        torch.manual_seed(0)
        result = function(*args)
        if dist.is_initialized():  # The function may have replaced the group with its own, and closed that.
            dist.barrier()
            if state := sys.modules.get("megatron.core.parallel_state"):
                state.destroy_model_parallel()
            dist.destroy_process_group()
    return result
