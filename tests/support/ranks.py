"""Real processes over gloo, on loopback, that are reused from test to test."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from nemo_optim.parallel.network import loopback

PATIENCE = 240


class Ranks:
    def __init__(self):
        self._workers = []

    def run(self, size, function, *args, backend="gloo"):
        """Call a module-level function on each rank of a new world. Returns the results in order of rank."""
        context = multiprocessing.get_context("spawn")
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
                    job = (rank, size, Path(folder, "store"), function, args, backend)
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


def _call(rank, size, path, function, args, backend):
    store = dist.FileStore(str(path), size)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    torch.manual_seed(0)
    result = function(*args)
    dist.barrier()
    if state := sys.modules.get("megatron.core.parallel_state"):
        state.destroy_model_parallel()
    dist.destroy_process_group()
    return result
