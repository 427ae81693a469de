"""What this machine and container allow, found by trying it."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from onecopy.errors import OnecopyError
from onecopy.memory import budget, folder, libc
from onecopy.memory.cgroups import memory_limits
from onecopy.memory.header import Identity
from onecopy.memory.placement import Placement
from onecopy.memory.records import RecordStore
from onecopy.memory.sizes import format_size

_LEAST_BYTES = 10**9  # A few workers' batches, or a cache worth having.
_LEAST_OPEN_FILES = 1024
_SYSTEM_UIDS = 1000
_TRIAL_SECONDS = 120
_USE_FILES = "Set ONECOPY_DIR to a local folder that every rank sees, such as /dev/shm."


class Result(NamedTuple):
    name: str
    status: Literal["ok", "warning", "failed"]  # Only "failed" stops onecopy from working.
    detail: str
    remedy: str | None = None


def run_checks(directory: str | None) -> list[Result]:
    with ThreadPoolExecutor(2) as pool:
        decoders, cuda = pool.submit(_decoders), pool.submit(_cuda)
        # With a directory, caches are files. Without one, files serve only `keep`.
        return [
            _needed_if(directory is None, _memfd()),
            _needed_if(directory is None, _discovery()),
            _dev_shm(),
            _memory_limit(),
            _open_files(),
            _needed_if(directory is not None, _kept_directory(directory)),
            _remove_ipc(directory),
            decoders.result(),
            cuda.result(),
        ]


def _needed_if(needed: bool, result: Result) -> Result:
    return result._replace(status="warning") if result.status == "failed" and not needed else result


def _memfd() -> Result:
    try:
        with open(libc.memfd_create("doctor"), "r+b", buffering=0) as file:
            file.write(bytes(4096))
            libc.map_file(file.fileno(), 0, 4096, "write")[0] = 1
    except (OSError, OnecopyError) as error:
        return Result("memfd", "failed", f"cannot create shared memory: {error}", _USE_FILES)
    return Result("memfd", "ok", "shared memory can be created, written and mapped")


def _discovery() -> Result:
    name, key = "discovery", os.urandom(16).hex()
    try:
        with closing(RecordStore.open(trial_identity(key), Placement())) as store:
            store.put(0, [key.encode()])
            found, text = _trial("find", key)
    except (OSError, OnecopyError) as error:
        found, text = False, str(error)
    if not found:
        return Result(name, "failed", f"another process cannot find a cache: {text}", _USE_FILES)
    return Result(name, "ok", "another process found a cache through /proc, and read it")


def trial_identity(key: str) -> Identity:
    return Identity("samples", "onecopy doctor", key, slots=1)


def _dev_shm() -> Result:
    name = "/dev/shm"
    remedy = "Start the container with --shm-size=8g or --ipc=host; in Kubernetes, mount a Memory emptyDir."
    try:
        with tempfile.TemporaryFile(dir=name) as file:
            os.posix_fallocate(file.fileno(), 0, 4096)
        size, _, free = shutil.disk_usage(name)
    except OSError as error:
        return Result(name, "warning", f"DataLoader's workers cannot send batches: {error.strerror}", remedy)
    detail = f"{format_size(free)} free of {format_size(size)}"
    if size and free < _LEAST_BYTES:
        if size > 2 * _LEAST_BYTES:
            remedy = "Free some: `onecopy ls` shows your kept caches, and `onecopy rm` removes one."
        effect = "That does not limit a cache, but DataLoader's workers die of a bus error when it is full"
        return Result(name, "warning", f"{detail}. {effect}", remedy)
    return Result(name, "ok", detail)


def _memory_limit() -> Result:
    name, machine, spare = "cgroup limit", psutil.virtual_memory().total, max(budget.spare_ram_bytes(), 0)
    limit = min((limit.limit_bytes for limit in memory_limits()), default=None)
    shown = "none" if limit is None else format_size(limit)
    detail = f"{shown}, on a machine of {format_size(machine)}; caches may take {format_size(spare)} now"
    if spare < _LEAST_BYTES:
        remedy = (
            "Ask for more (docker --memory, sbatch --mem), or set ONECOPY_DIR to a folder on a local SSD."
        )
        return Result(name, "warning", detail, remedy)
    return Result(name, "ok", detail)


def _open_files() -> Result:
    name, (soft, hard) = "open files", resource.getrlimit(resource.RLIMIT_NOFILE)
    detail = f"a process may open {soft:,}"
    if soft < _LEAST_OPEN_FILES:
        effect = "Each cache takes three, and each tensor that a worker sends takes one"
        remedy = (
            f"Run `ulimit -n {min(hard, 65536)}` before training."
            if hard >= _LEAST_OPEN_FILES
            else "Raise nofile in /etc/security/limits.conf, or pass docker --ulimit nofile=65536."
        )
        return Result(name, "warning", f"{detail}. {effect}", remedy)
    return Result(name, "ok", detail)


def _kept_directory(directory: str | None) -> Result:
    name, place = "kept directory", directory or folder.default_directory()
    remedy = "Set ONECOPY_DIR to a folder of your own, with room, on a local disk."
    try:
        # Not kept itself, so that it goes away even if this process is killed.
        identity, placement = trial_identity(os.urandom(16).hex()), Placement(directory=place)
        with closing(RecordStore.open(identity, placement)) as store:
            spare, in_ram = max(store.segment.spare_bytes(1.0), 0), store.segment.in_ram
            if spare and not (store.put(0, [b"trial"]) and store.view(0) is not None):
                return Result(name, "failed", f"a sample written to {place} cannot be read back", remedy)
    except (OSError, OnecopyError) as error:
        return Result(name, "failed", str(error).partition(". ")[0], remedy)
    medium = "in RAM, until a reboot" if in_ram else "on disk"
    detail = f"{folder.folder_path(place)} has room for {format_size(spare)}, {medium}"
    return Result(name, "ok", detail) if spare >= _LEAST_BYTES else Result(name, "warning", detail, remedy)


def _remove_ipc(directory: str | None) -> Result:
    name, place = "RemoveIPC", os.path.realpath(folder.folder_path(directory))
    if not place.startswith("/dev/shm/"):
        return Result(name, "ok", "kept caches are outside /dev/shm, so systemd leaves them at logout")
    if not os.path.isdir("/run/systemd/seats"):
        return Result(name, "ok", "systemd-logind is not running here, so it removes nothing at logout")
    user = psutil.Process().username()
    exempt = os.getuid() < _SYSTEM_UIDS or os.path.exists(f"/var/lib/systemd/linger/{user}")
    if exempt or not logind_removes_ipc(Path("/")):
        return Result(name, "ok", "systemd leaves your files in /dev/shm at logout")
    return Result(
        name,
        "warning",
        "systemd empties your part of /dev/shm at your last logout, kept caches included",
        "Run `loginctl enable-linger`, set RemoveIPC=no in logind.conf, or set ONECOPY_DIR to a local disk.",
    )


def logind_removes_ipc(root: Path) -> bool:
    """Read logind's settings as it does: the main file, then the drop-ins by name. /etc overrides /usr."""
    folders = [root / prefix / "systemd" for prefix in ("usr/lib", "usr/local/lib", "run", "etc")]
    main = [path for home in folders if (path := home / "logind.conf").exists()][-1:]
    drop_ins = {path.name: path for home in folders for path in home.glob("logind.conf.d/*.conf")}
    removes = True
    for path in (*main, *(drop_ins[name] for name in sorted(drop_ins))):
        with suppress(OSError):
            for line in path.read_text(errors="replace").splitlines():
                setting, _, value = (part.strip() for part in line.partition("="))
                if setting == "RemoveIPC":
                    removes = value.lower() not in ("no", "n", "false", "f", "off", "0")
    return removes


def _decoders() -> Result:
    works, text = _trial("decoders")
    if works:
        return Result("decoders", "ok", text)
    remedy = (
        "Run `pip uninstall opencv-python opencv-contrib-python`, whose files clash, and then "
        "`pip install --force-reinstall pillow simplejpeg opencv-python-headless`."
    )
    return Result("decoders", "failed", text, remedy)


def _cuda() -> Result:
    works, text = _trial("cuda")
    if works:
        return Result("CUDA", "ok", text)
    remedy = "Install a build of torch that suits the driver (see nvidia-smi). In Docker, pass --gpus all."
    return Result("CUDA", "warning", text, remedy)


def _trial(*arguments: str) -> tuple[bool, str]:
    """Run a trial in a process of its own, where a library may crash or hang. Return its last line."""
    command = [sys.executable, "-m", "onecopy.diagnostics.trials", *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_TRIAL_SECONDS} seconds"
    except OSError as error:
        return False, f"cannot start a process: {error.strerror}"
    lines = done.stdout.strip().splitlines()
    return done.returncode == 0, lines[-1] if lines else f"the trial ended with status {done.returncode}"
