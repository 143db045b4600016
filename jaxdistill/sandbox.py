"""Runs untrusted Python under bubblewrap: one process, without the network or the user's files."""

import contextlib
import errno
import functools
import importlib
import os
import platform
import re
import selectors
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple

from jaxdistill.utils.errors import UserError

Ending = Literal["ok", "error", "time", "output"]  # the last two name an exceeded limit


class Limits(NamedTuple):
    seconds: float | None = 10.0
    memory_mib: int = 1024
    files_mib: int = 16
    output_bytes: int = 2**20


class Result(NamedTuple):
    ending: Ending
    output: str  # standard output and error, in the order written


_INSTALL_ADVICE = (
    "Generated code runs only under bubblewrap 0.8 or newer, on Linux: `apt install bubblewrap`, "
    "or `conda install -c conda-forge bubblewrap`. The system must allow user namespaces, which "
    "containers and Ubuntu's AppArmor may forbid; see docs/sandbox.md"
)

# The top-level modules that a program needs to import each package.
_PACKAGE_MODULES = {
    "numpy": ("numpy",),
    "pytest": ("pytest", "_pytest", "py", "iniconfig", "packaging", "pluggy", "pygments"),
}

# The launcher prints this first, which distinguishes a sandbox failure from a program failure.
_START_MARKER = b"started\n"
_LAUNCHER = """
import builtins, posix, resource, sys
memory, files = (int(mib) << 20 for mib in sys.argv[1:])
for name, limit in dict(AS=memory, FSIZE=files, NOFILE=64, CORE=0).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
source, main = sys.stdin.read(), type(sys)("__main__")
posix.ftruncate(0, 0)
sys.argv, sys.modules["__main__"] = [""], main
sys.path.append("/python/packages")
builtins.exit = builtins.quit = sys.exit
posix.write(1, b"started\\n")
try:
    exec(compile(source, "<program>", "exec"), vars(main))
except Exception as error:
    error.__traceback__ = error.__traceback__.tb_next  # without this frame
    sys.__excepthook__(type(error), error, error.__traceback__)
    sys.exit(1)
"""

# The AUDIT_ARCH of each architecture, and the denied system calls with their numbers on each.
_AUDIT_ARCHES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_FORBIDDEN_CALLS = {
    # RLIMIT_NPROC does not bind root, and each new process would have a memory limit of its own.
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "io_uring_setup": (425, 425),
    # Memory that RLIMIT_AS does not count. In a new namespace, a program could mount a tmpfs.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "unshare": (272, 97),
    # Not isolated by namespaces: vsock sockets, keyrings, and the bwrap process.
    "socket": (41, 198),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
}


def require(limits: Limits = Limits()) -> None:  # noqa: B008
    """Raise a `UserError` with installation instructions, unless the sandbox works."""
    result = run("import math", limits._replace(seconds=60))
    if result.ending != "ok":
        raise _create_setup_error(f"Python fails in it ({result.output.strip() or result.ending})")


def run(source: str, limits: Limits = Limits(), packages: tuple[str, ...] = ()) -> Result:  # noqa: B008
    """Run `source`, which can import `packages` (numpy, pytest). This function is thread-safe.

    The program has terminated by the time it returns or raises.
    """
    with _start_process(source, limits, packages) as process:
        assert process.stdout is not None
        max_bytes = len(_START_MARKER) + limits.output_bytes
        output, exceeded_limit = _read_output(process.stdout, limits.seconds, max_bytes)
        ending = exceeded_limit or ("error" if process.wait() else "ok")
    bwrap_output, marker, program_output = output.partition(_START_MARKER)
    if not marker and not exceeded_limit:
        reason = bwrap_output.decode(errors="replace").strip() or f"status {process.returncode}"
        raise _create_setup_error(f"it did not start ({reason})")
    return Result(ending, program_output[: limits.output_bytes].decode(errors="replace"))


@contextlib.contextmanager
def _start_process(
    source: str, limits: Limits, packages: tuple[str, ...]
) -> Iterator[subprocess.Popen[bytes]]:
    if sys.platform != "linux" or platform.machine() not in _AUDIT_ARCHES:
        raise _create_setup_error(f"it needs Linux on {' or '.join(_AUDIT_ARCHES)}")
    if not (bwrap := shutil.which("bwrap")):
        raise _create_setup_error("bwrap is not on the PATH")
    program = source.encode(errors="backslashreplace")
    with _create_file(program) as stdin, _create_file(_build_seccomp_filter()) as rules:
        try:
            process = subprocess.Popen(
                [bwrap, "--seccomp", str(rules.fileno()), *_list_arguments(limits, packages)],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[rules.fileno()],
                env={},
                start_new_session=True,  # no controlling terminal, and a process group to kill
            )
        except OSError as error:
            raise _create_setup_error(f"it did not start ({error})") from error
    with process:
        try:
            yield process
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def _read_output(pipe: IO[bytes], timeout: float | None, limit: int) -> tuple[bytes, Ending | None]:
    """Read until EOF, `timeout` or `limit` bytes. A program cannot close bwrap's end early."""
    output, start_time = bytearray(), time.monotonic()
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while len(output) <= limit:
            remaining = None if timeout is None else start_time + timeout - time.monotonic()
            if (remaining is not None and remaining <= 0) or not selector.select(remaining):
                return bytes(output), "time"
            if not (chunk := os.read(pipe.fileno(), 2**16)):
                return bytes(output), None
            output += chunk
    return bytes(output), "output"


def _list_arguments(limits: Limits, packages: tuple[str, ...]) -> list[str]:
    """Omit /proc and /dev: root owns their files, and needs no capability to modify them."""
    return [
        *("--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent"),
        *("--hostname", "sandbox"),
        *_list_python_mounts(),
        *(argument for package in packages for argument in _list_package_arguments(package)),
        *("--size", str(limits.files_mib << 20), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *("--remount-ro", "/"),
        *("--setenv", "PYTHONHOME", "/python", "--setenv", "LD_LIBRARY_PATH", "/python/lib"),
        *("--setenv", "PYTHONHASHSEED", "0"),  # deterministic set order, for an exact resume
        *("/python/bin/python", "-S", "-B", "-u", "-X", "utf8", "-c", _LAUNCHER),
        *(str(limits.memory_mib), str(limits.files_mib)),
    ]


@functools.cache
def _list_python_mounts() -> list[str]:
    """Mount Python's files individually, because their directories may contain user files."""
    python, library = Path(sys.executable).resolve(), Path(os.__file__).parent
    mount_point = f"/python/{sys.platlibdir}/{library.name}"
    files = {"/python/bin/python": str(python), mount_point: str(library)}
    modules = [path for path in library.glob("lib-dynload/*.so") if "tkinter" not in path.name]
    mounts = _bind_read_only(files | _find_shared_libraries([python, *modules]))
    if (library / "site-packages").is_dir():
        site_packages = f"{mount_point}/site-packages"
        mounts += ["--tmpfs", site_packages, "--remount-ro", site_packages]
    return mounts


@functools.cache
def _list_package_arguments(package: str) -> list[str]:
    """Return bwrap's arguments that mount `package`, without the rest of site-packages."""
    files = {}
    for name in _PACKAGE_MODULES[package]:
        module = importlib.import_module(name)  # which caches its bytecode; the sandbox cannot
        path = Path(str(module.__file__))
        path = path.parent if path.stem == "__init__" else path
        for source in filter(Path.exists, [path, path.with_name(f"{name}.libs")]):
            files[f"/python/packages/{source.name}"] = str(source)
        files |= _find_shared_libraries(path.rglob("*.so"))
    files = {target: path for target, path in files.items() if target not in _list_python_mounts()}
    return [*_bind_read_only(files), "--setenv", "OPENBLAS_NUM_THREADS", "1"]  # threads are denied


def _find_shared_libraries(binaries: Iterable[Path]) -> dict[str, str]:
    """Return each library that `binaries` link, by its path in the sandbox."""
    linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    return {
        os.path.join("/python/lib", name): path or name  # the loader's name is an absolute path
        for name, path in re.findall(r"^\t(.+?)(?: => (.+))? \(0x", linked, re.MULTILINE)
        if os.path.isabs(path or name)
    }


def _bind_read_only(files: dict[str, str]) -> list[str]:
    return [argument for target, path in files.items() for argument in ("--ro-bind", path, target)]


def _build_seccomp_filter() -> bytes:
    """Return classic BPF. An instruction is (opcode, jump if true, jump if false, operand)."""
    load, if_equal, if_at_least, return_value = 0x20, 0x15, 0x35, 0x06
    allow, deny = (return_value, 0, 0, 0x7FFF0000), (return_value, 0, 0, 0x50000 | errno.EPERM)
    machine = platform.machine()
    # Another calling convention (32-bit, x32) would reach the same calls by other numbers.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, _AUDIT_ARCHES[machine]), deny]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), deny]
    for numbers in _FORBIDDEN_CALLS.values():
        if number := numbers[list(_AUDIT_ARCHES).index(machine)]:
            program += [(if_equal, 0, 1, number), deny]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])


def _create_file(content: bytes) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def _create_setup_error(reason: str) -> UserError:
    return UserError(f"there is no working sandbox: {reason}. {_INSTALL_ADVICE}")
