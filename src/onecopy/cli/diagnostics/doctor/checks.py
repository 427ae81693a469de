"""What this machine and container allow, found by trying it."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import psutil

from onecopy.cli.diagnostics.doctor.results import REPORT_IT, Status, Verdict
from onecopy.errors import OnecopyError
from onecopy.memory import budget, libc
from onecopy.memory.segments import folder
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.sizes import format_size
from onecopy.memory.stores.records import RecordStore
from onecopy.memory.stores.views import Views
from onecopy.system.cgroups import memory_limits
from onecopy.system.ram import machine_ram

_LEAST_BYTES = 10**9  # A few workers' batches, or a cache worth having.
_LEAST_OPEN_FILES = 1024
_SYSTEM_UIDS = 1000
_TRIAL_SECONDS = 120
_USE_FILES = "Set ONECOPY_DIR to a local folder that every rank sees, such as /dev/shm."
_MEND_DECODERS = (
    "Run `pip uninstall opencv-python opencv-contrib-python`, whose files clash, and then "
    "`pip install --force-reinstall pillow simplejpeg opencv-python-headless`."
)
_MEND_CUDA = "Install a build of torch that suits the driver (see nvidia-smi). In Docker, pass --gpus all."


def run_checks(directory: str | None) -> dict[str, Verdict]:
    # With a directory, caches are files. Without one, files serve only `keep`.
    checks: dict[str, Callable[[], Verdict]] = {
        "memfd": lambda: _needed_if(directory is None, _memfd()),
        "discovery": lambda: _needed_if(directory is None, _discovery()),
        "/dev/shm": _dev_shm,
        "cgroup limit": _memory_limit,
        "open files": _open_files,
        "kept directory": lambda: _needed_if(directory is not None, _kept_directory(directory)),
        "RemoveIPC": lambda: _remove_ipc(directory),
        "decoders": lambda: _tried("decoders", "failed", _MEND_DECODERS),
        "kernels": _kernels,
        "CUDA": lambda: _tried("cuda", "warning", _MEND_CUDA),
    }
    return {name: _guarded(check) for name, check in checks.items()}


def _guarded(check: Callable[[], Verdict]) -> Verdict:
    """The doctor is called where something is already wrong, so any error is a finding."""
    try:
        return check()
    except OnecopyError as error:
        return Verdict("failed", error.problem, str(error.remedy or REPORT_IT))
    except Exception as error:
        return Verdict("failed", f"the check itself failed: {type(error).__name__}: {error}", REPORT_IT)


def _needed_if(needed: bool, finding: Verdict) -> Verdict:
    return finding._replace(status="warning") if finding.status == "failed" and not needed else finding


def _memfd() -> Verdict:
    try:
        with open(libc.memfd_create("doctor"), "r+b", buffering=0) as file:
            file.write(bytes(4096))
            libc.map_file(file.fileno(), 0, 4096, "write")[0] = 1
    except (OSError, OnecopyError) as error:
        return Verdict("failed", f"cannot create shared memory: {error}", _USE_FILES)
    return Verdict("ok", "shared memory can be created, written and mapped")


def _discovery() -> Verdict:
    key = os.urandom(16).hex()
    try:
        with closing(RecordStore.open(trial_identity(key), Placement())) as store:
            store.put(0, [key.encode()])
            found, text = _trial("find", key)
    except (OSError, OnecopyError) as error:
        found, text = False, str(error)
    if not found:
        return Verdict("failed", f"another process cannot find a cache: {text}", _USE_FILES)
    return Verdict("ok", "another process found a cache through /proc, and read it")


def trial_identity(key: str) -> Identity:
    return Identity("samples", "onecopy doctor", key, slots=1)


def _dev_shm() -> Verdict:
    remedy = "Start the container with --shm-size=8g or --ipc=host; in Kubernetes, mount a Memory emptyDir."
    try:
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            os.posix_fallocate(file.fileno(), 0, 4096)
        size, _, free = shutil.disk_usage("/dev/shm")
    except OSError as error:
        return Verdict("warning", f"DataLoader's workers cannot send batches: {error.strerror}", remedy)
    detail = f"{format_size(free)} free of {format_size(size)}"
    if size and free < _LEAST_BYTES:
        if size > 2 * _LEAST_BYTES:
            remedy = "Free some: `onecopy ls` shows your kept caches, and `onecopy rm` removes one."
        effect = "Caches and Loader need none of it, but DataLoader's workers die when it is full"
        return Verdict("warning", f"{detail}. {effect}", remedy)
    return Verdict("ok", detail)


def _memory_limit() -> Verdict:
    machine, spare = machine_ram().limit_bytes, max(budget.spare_ram_bytes(), 0)
    limit = min((limit.limit_bytes for limit in memory_limits()), default=None)
    shown = "none" if limit is None else format_size(limit)
    detail = f"{shown}, on a machine of {format_size(machine)}; caches may take {format_size(spare)} now"
    if spare < _LEAST_BYTES:
        remedy = (
            "Ask for more (docker --memory, sbatch --mem), or set ONECOPY_DIR to a folder on a local SSD."
        )
        return Verdict("warning", detail, remedy)
    return Verdict("ok", detail)


def _open_files() -> Verdict:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    detail = f"a process may open {soft:,}"
    if soft < _LEAST_OPEN_FILES:
        effect = "Each cache takes three, and each tensor that DataLoader's workers send takes one"
        remedy = (
            f"Run `ulimit -n {min(hard, 65536)}` before training."
            if hard >= _LEAST_OPEN_FILES
            else "Raise nofile in /etc/security/limits.conf, or pass docker --ulimit nofile=65536."
        )
        return Verdict("warning", f"{detail}. {effect}", remedy)
    return Verdict("ok", detail)


def _kept_directory(directory: str | None) -> Verdict:
    place = directory or folder.default_directory()
    remedy = "Set ONECOPY_DIR to a folder of your own, with room, on a local disk."
    try:
        # Not kept itself, so that it goes away even if this process is killed.
        identity, placement = trial_identity(os.urandom(16).hex()), Placement(directory=place)
        with closing(RecordStore.open(identity, placement)) as store:
            spare, in_ram = max(store.segment.spare_bytes(1.0), 0), store.segment.in_ram
            if spare and not (store.put(0, [b"trial"]) and store.view(0, Views()) is not None):
                return Verdict("failed", f"a sample written to {place} cannot be read back", remedy)
    except (OSError, OnecopyError) as error:
        return Verdict("failed", getattr(error, "problem", str(error)), remedy)
    medium = "in RAM, until a reboot" if in_ram else "on disk"
    detail = f"{folder.folder_path(place)} has room for {format_size(spare)}, {medium}"
    return Verdict("ok", detail) if spare >= _LEAST_BYTES else Verdict("warning", detail, remedy)


def _remove_ipc(directory: str | None) -> Verdict:
    place = os.path.realpath(folder.folder_path(directory))
    if not place.startswith("/dev/shm/"):
        return Verdict("ok", "kept caches are outside /dev/shm, so systemd leaves them at logout")
    if not os.path.isdir("/run/systemd/seats"):
        return Verdict("ok", "systemd-logind is not running here, so it removes nothing at logout")
    user = psutil.Process().username()
    exempt = os.getuid() < _SYSTEM_UIDS or os.path.exists(f"/var/lib/systemd/linger/{user}")
    if exempt or not logind_removes_ipc(Path("/")):
        return Verdict("ok", "systemd leaves your files in /dev/shm at logout")
    return Verdict(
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


def _kernels() -> Verdict:
    if os.environ.get("ONECOPY_KERNELS"):
        return _tried("kernels", "warning", "Unset ONECOPY_KERNELS.")
    return _tried("kernels", "warning", "With a C compiler and Python's headers, install onecopy again.")


def _tried(trial: str, status_if_it_fails: Status, remedy: str) -> Verdict:
    works, text = _trial(trial)
    return Verdict("ok", text) if works else Verdict(status_if_it_fails, text, remedy)


def _trial(*arguments: str) -> tuple[bool, str]:
    """Run a trial in a process of its own, where a library may crash or hang. Return its last line."""
    command = [sys.executable, "-m", "onecopy.cli.diagnostics.doctor.trials", *arguments]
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
