"""Processes for hivemind's peers, which fork, start daemons and change global settings.

pytest's process never imports hivemind. A nursery process does, once, and forks a fresh child for each peer.
Each child leads a process group, which is killed whole when its test ends or pytest's process goes away.
"""

import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

PATIENCE = 180


def _receive(pipe):
    assert pipe.poll(PATIENCE), "a peer hangs"
    return pickle.loads(pipe.recv_bytes())


class Remote:
    """Calls the methods of a `hivemind_peer.Peer` in its process."""

    def __init__(self, pipe, pid):
        self.pipe, self.pid = pipe, pid

    def send(self, method, *args, **kwargs):
        self.pipe.send_bytes(pickle.dumps((method, args, kwargs)))

    def result(self):
        failure, value = _receive(self.pipe)
        assert not failure, failure
        return value

    def __call__(self, method, *args, **kwargs):
        self.send(method, *args, **kwargs)
        return self.result()


class Nursery:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()  # pytest's paths are too long for a Unix socket
        # Memory shared by file name would outlive a killed peer.
        env = {"HIVEMIND_MEMORY_SHARING_STRATEGY": "file_descriptor", "TMPDIR": self._folder.name}
        self._log = Path(self._folder.name, "log")
        near, far = socket.socketpair()
        with far, self._log.open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.integrations.hivemind_nursery", str(far.fileno())],
                cwd=Path(__file__).parents[2],
                env=os.environ | env | {"OMP_NUM_THREADS": "1"},
                pass_fds=[far.fileno()],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._pipe = Connection(near.detach())

    def fork(self):
        near, far = Pipe()
        with far:
            self._pipe.send("fork")
            send_handle(self._pipe, far.fileno(), None)
            return Remote(near, _receive(self._pipe))

    def kill_peers(self):
        """Returns what they have logged."""
        text = self._log.read_text(errors="replace")
        if self._process.poll() is None:
            self._pipe.send("kill")
            _receive(self._pipe)
        self._log.write_text("")
        return text

    def close(self):
        self._pipe.close()
        try:
            self._process.wait(PATIENCE)
        finally:
            self._process.kill()
            self._folder.cleanup()


def _serve(pipe, peer):
    while True:
        method, args, kwargs = pickle.loads(pipe.recv_bytes())
        try:
            reply = pickle.dumps((None, getattr(peer, method)(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


def _kill(children):
    while children:
        pid = children.pop()
        os.kill(pid, signal.SIGKILL)  # it may not lead its group yet
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _main(orders):
    from tests.integrations.hivemind_peer import Peer, warm_up

    warm_up()
    gc.freeze()  # or each child's collector would copy all these pages
    children = []
    try:
        while True:
            if orders.recv() == "kill":
                _kill(children)
                orders.send(None)
                continue
            with Connection(recv_handle(orders)) as pipe:
                if (pid := os.fork()) == 0:
                    try:
                        os.setsid()
                        orders.close()
                        _serve(pipe, Peer())
                    finally:
                        os._exit(0)
            children.append(pid)
            orders.send(pid)
    except EOFError:
        pass
    finally:
        _kill(children)


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])))
    os._exit(0)  # tearing down torch and Numba takes seconds
