"""A real SLURM of two nodes, in namespaces of its own.

Its network has only a loopback interface, whatever a program binds to. Its host names are its own. All its
processes end with the first, which ends when the pipe from the test process closes.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 240
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "srun", "munged", "unshare", "nsenter", "ip", "ss")
UNSHARE = ("unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")

# cred_expire is also how long a requeued job waits. The GPUs are only device files for SLURM to hand out.
SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=8
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6821 CPUs=8 Gres=gpu:2
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6822 CPUs=8 Gres=gpu:2
PartitionName=all Nodes=node[1-2] Default=YES State=UP
"""

BOOT = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With only 127.0.0.1, getaddrinfo tells SLURM that there is no IPv4.
echo localhost > /proc/sys/kernel/hostname
mount --bind hosts /etc/hosts
mknod gpu0 c 1 3
mknod gpu1 c 1 5
munged --foreground --force --socket="$PWD/munge.socket" --key-file="$PWD/munge.key" \
    --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" &
until [ -S munge.socket ]; do kill -0 $!; sleep 0.05; done
slurmctld -D &
slurmd -D -N node1 &
slurmd -D -N node2 &
echo ready > ready
read -r _
"""


def why_not():
    """What keeps the cluster from running here, if anything."""
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"needs {', '.join(missing)}: .ci/run shows how to install SLURM"
    trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    if os.geteuid() or trial.returncode:
        return f"needs root and namespaces, to keep SLURM off the network. {trial.stderr.strip()}"
    return None


class Cluster:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "daemons.log"
        for name in ("state", "node1", "node2", "tmp"):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n")
        (folder / "hosts").write_text("127.0.0.1 localhost node1 node2\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        foreign = ("SLURM", "SBATCH", "SRUN", "SALLOC", "MASTER_", "GLOO_", "NCCL_", "OMP_", "CUDA_VISIBLE")
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(foreign)} | {
            "PATH": PATH,
            "SLURM_CONF": str(folder / "slurm.conf"),
            "TMPDIR": str(folder / "tmp"),
            "PYTHON": sys.executable,
            "PYTHONPATH": f"{ROOT}:{os.environ['PYTHONPATH']}",
            "CUDA_VISIBLE_DEVICES": "",
        }
        with self.log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self._owner = subprocess.Popen([*UNSHARE, "sh", "-ec", BOOT], cwd=folder, env=self.env, **pipes)

    def wait_until_idle(self):
        self.wait_for((self.folder / "ready").exists)
        self.wait_for(lambda: self.run("sinfo", "-hNo", "%t").stdout.split() == ["idle", "idle"])

    def close(self):
        self._owner.communicate(timeout=PATIENCE)

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert self._owner.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.1)
        return result

    def run(self, *command, cwd=None, env=None):
        spaces = f"/proc/{self._owner.pid}/ns"
        enter = [f"--net={spaces}/net", f"--uts={spaces}/uts", f"--mount={spaces}/mnt"]
        enter += [f"--pid={spaces}/pid_for_children", "env", f"--chdir={cwd or self.folder}"]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": PATIENCE}
        return subprocess.run(["nsenter", *enter, *map(str, command)], env=self.env | (env or {}), **options)

    def submit(self, *arguments, cwd, env=None):
        result = self.run("sbatch", "--parsable", *arguments, cwd=cwd, env=env)
        assert result.returncode == 0, result.stderr
        return Job(self, result.stdout.strip(), cwd)


class Job:
    def __init__(self, cluster, number, cwd):
        self.cluster, self.number, self._log = cluster, number, cwd / f"slurm-{number}.out"

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def outcome(self):
        """State, exit status and restarts, once the job has ended for good."""
        words = self.cluster.run("scontrol", "show", "job", self.number).stdout.split()
        fields = dict(word.split("=", 1) for word in words if "=" in word)
        if fields["JobState"] in ("PENDING", "RUNNING", "COMPLETING"):
            return None
        return fields["JobState"], int(fields["ExitCode"].partition(":")[0]), int(fields["Restarts"])

    def finish(self):
        return self.cluster.wait_for(self.outcome)

    def wait_for(self, text, count=1):
        self.cluster.wait_for(lambda: self.log.count(text) >= count or self.outcome())
        assert self.log.count(text) >= count, self.log

    def signal(self, *options):
        result = self.cluster.run("scancel", *options, self.number)
        assert result.returncode == 0, result.stderr
