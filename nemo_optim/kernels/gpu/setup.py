"""Prepares Triton for its first launch: it needs a C compiler, and a cache that no other node writes to."""

import os
import shutil
import socket
import stat
import sys
import sysconfig
import tempfile
from importlib import import_module
from pathlib import Path


def use_local_cache() -> None:
    """Give this node a Triton cache of its own, unless the user has chosen a folder.

    Triton's default is in the home folder, where nodes replace each other's files and NFS reports "Stale file
    handle". TRITON_HOME moves only that default, so a folder that torch.compile chooses later still wins.
    """
    if "TRITON_HOME" not in os.environ and "TRITON_CACHE_DIR" not in os.environ:
        os.environ["TRITON_HOME"] = str(_local_folder())


def _local_folder() -> Path:
    """Choose a cache folder that is private and not `noexec`, since Triton loads libraries from it."""
    host = socket.gethostname()  # TMPDIR may be shared between nodes too.
    folder = Path(tempfile.gettempdir(), f"triton-{os.getuid()}-{host}")
    if not os.path.lexists(folder):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    found = folder.lstat()
    private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022
    if private and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
        return folder
    return Path.home() / ".triton" / "hosts" / host


def prepare_triton() -> None:
    """Load Triton's driver module, which Triton compiles from C on first use.

    Raises:
        ValueError: If that fails. The message names the packages to install.
    """
    triton = import_module("triton")
    if triton.knobs.runtime.interpret:
        return
    use_local_cache()
    try:
        triton.runtime.driver.active  # noqa: B018
    except Exception as error:  # Triton passes on whatever the compiler's process or the loader raises.
        cause = _missing_packages() or f"Triton cannot load its driver module ({error}). Fix that"
        raise ValueError(f'{cause}, or use backend="torch", which is several times slower') from error


def _missing_packages() -> str | None:
    """Look for the compiler and the header where Triton does, and say how to install what is missing."""
    chosen = os.environ.get("CC")
    if chosen is not None and not shutil.which(chosen):
        return f"Triton compiles with CC='{chosen}', which is not a program. Correct or unset CC"
    missing = []
    if chosen is None and not (shutil.which("gcc") or shutil.which("clang")):
        missing.append(("a C compiler", "gcc libc6-dev", "gcc"))
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        missing.append(("Python.h", f"{python}-dev", f"{python}-devel"))
    if not missing:
        return None
    things, debian, red_hat = zip(*missing, strict=True)
    return (
        f"Triton needs {' and '.join(things)}, which this machine lacks. Run `apt-get install "
        f"{' '.join(debian)}` or `dnf install {' '.join(red_hat)}`"
    )
