"""Starting, probing and lending out the sandbox's servers. Each does one job at a time, in its own scratch folder."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from kit.sandbox.inside import landlock, seccomp
from kit.sandbox.readable import package_files, python_files
from kit.support.env_vars import CORES
from kit.support.errors import KitError, UsageError

ISOLATIONS = ("landlock", "bubblewrap")
_HERE = Path(__file__).resolve().parent
_START_SECONDS = 60
_BLOCK = 4096  # what an empty file is counted as

_idle: defaultdict[tuple[str, tuple[str, ...]], list["Server"]] = defaultdict(list)
_busy = threading.Semaphore(CORES)  # more jobs than cores would make the time limit unfair
os.register_at_fork(after_in_child=_idle.clear)


class Server:
    def __init__(self, isolation: str, packages: tuple[str, ...]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="kit-sandbox-")).resolve()
        self._scratch, site, log = folder / "scratch", folder / "site", folder / "log"
        self._scratch.mkdir()
        site.mkdir()
        for name, path in package_files(packages).items():
            (site / name).symlink_to(path)
        readable = [*python_files(), *map(str, package_files(packages).values()), str(site)]

        python = os.path.realpath(sys.executable)
        start = f"import sys; sys.path[0] = {str(_HERE)!r}; from inside.serve import main; main()"
        settings = {"isolation": isolation, "readable": readable, "imports": packages}
        settings |= {"site": str(site), "scratch": str(self._scratch)}
        command = [python, "-S", "-s", "-X", "utf8", "-c", start, json.dumps(settings)]
        if isolation == "bubblewrap":
            command = [*_bubblewrap([*readable, python, str(_HERE / "inside")], self._scratch), *command]
        self._socket, theirs = socket.socketpair()
        with theirs, log.open("w") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=errors,
                stderr=errors,
                cwd=self._scratch,
                env=_environment(self._scratch),
                start_new_session=True,
            )
        self.close = weakref.finalize(self, _close, os.getpid(), self._socket, self._process, folder)
        self._socket.settimeout(_START_SECONDS)
        try:
            self._answer()
        except KitError:
            text = log.read_text(errors="replace").strip().rpartition("\n")[2]
            self.close()
            raise KitError(f"The sandbox did not start: {text}") from None

    def start(self, order: dict[str, Any], descriptors: Sequence[int]) -> None:
        """Fork a process, whose descriptors 0, 1, 2 and so on are these."""
        socket.send_fds(self._socket, [json.dumps(order).encode()], descriptors)

    def end(self) -> tuple[int, float]:
        """Kill what still runs, and empty the scratch folder. Returns the process's exit status and CPU seconds."""
        self._answer()  # to `start`
        status, seconds = self._answer(b".")
        if any(self._scratch.iterdir()):  # shutil.rmtree recurses, so deep enough folders would defeat it
            subprocess.run(["find", self._scratch, "-mindepth", "1", "-delete"], check=True)
        return status, seconds

    def threads(self) -> int:
        count = 0
        for child in psutil.Process(self._process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                count += child.num_threads()
        return count

    def holds_more_than(self, limit: int) -> bool:
        size, folders = 0, [str(self._scratch)]
        while folders and size <= limit:
            try:
                for entry in list(os.scandir(folders.pop())):
                    size += max(entry.stat(follow_symlinks=False).st_size, _BLOCK)
                    folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
            except FileNotFoundError:
                continue
            except OSError:  # nested past the longest path
                return True
        return size > limit

    def _answer(self, message: bytes = b"") -> Any:
        try:
            if message:
                self._socket.send(message)
            return json.loads(self._socket.recv(4096))
        except (OSError, ValueError):
            raise KitError("The sandbox's server stopped answering. Is the machine out of memory?") from None


@contextlib.contextmanager
def borrowed(isolation: str, packages: tuple[str, ...]) -> Iterator[Server]:
    key = (chosen(isolation), packages)
    with _busy:
        try:
            server = _idle[key].pop()
        except IndexError:
            server = Server(*key)
        try:
            yield server
        except BaseException:
            server.close()
            raise
        _idle[key].append(server)


def chosen(isolation: str) -> str:
    if isolation == "none" and os.name == "posix":
        return isolation
    tried = ISOLATIONS if isolation == "auto" else (isolation,)
    if found := next((each for each in tried if why_not(each) is None), None):
        return found
    reasons = "; ".join(f"{each}: {why_not(each)}" for each in tried)
    raise UsageError(f"The sandbox cannot isolate code on this machine ({reasons}). {_advice()}")


def _advice() -> str:
    """What would work here. The weaker settings are tried before they are named, and never chosen unasked."""
    if os.name != "posix":
        return "Use WSL 2, or another Linux machine."
    if found := next((each for each in ISOLATIONS if why_not(each) is None), None):
        return f'Give Sandbox isolation="{found}", which works here.'
    better = "Use a Linux machine with Landlock (5.13 or later; in a container, the host's kernel counts)."
    if sys.platform == "linux" and not shutil.which("bwrap"):
        better += " Outside a container, installing bubblewrap will do too."
    weaker, risk = ("none", "do all that you can") if why_not("seccomp") else ("seccomp", "read and change your files")
    setting = f'give the reward sandbox=Sandbox(isolation="{weaker}")'
    return f"{better} Or, where nothing of value is kept or mounted, {setting}: the code can then {risk}."


@functools.cache
def why_not(isolation: str) -> str | None:
    """The reason why an isolation fails here, which is found by trying it; None if it works."""
    if sys.platform != "linux" or os.uname().machine not in seccomp.ARCHITECTURES:
        return "it needs Linux on x86-64 or ARM64"
    if isolation == "landlock" and not landlock.version():
        return "the kernel does not offer it"
    if isolation == "bubblewrap" and not shutil.which("bwrap"):
        return "it is not installed"
    try:
        _idle[isolation, ()].append(Server(isolation, ()))
    except KitError as error:
        return str(error)
    return None


def _bubblewrap(readable: Sequence[str], scratch: Path) -> list[str]:
    command = [str(shutil.which("bwrap")), "--unshare-all", "--new-session", "--dev-bind", os.devnull, os.devnull]
    for path in readable:
        command += ["--dev-bind" if path.startswith("/dev/") else "--ro-bind", path, path]
    return [*command, "--bind", str(scratch), str(scratch), "--chdir", str(scratch), "--remount-ro", "/"]


def _environment(scratch: Path) -> dict[str, str]:
    variables = {"HOME": str(scratch), "TMPDIR": str(scratch), "PYTHONHASHSEED": "0", "PYTHONHOME": sys.base_prefix}
    variables["LD_LIBRARY_PATH"] = str(Path(sys.base_prefix, "lib"))
    # Each thread's heap and each library's thread pool would count against the memory limit.
    return variables | {"MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def _close(owner: int, connection: socket.socket, process: "subprocess.Popen[bytes]", folder: Path) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):  # macOS raises if the server has ended
            connection.shutdown(socket.SHUT_RDWR)  # the server then kills its children, and ends
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        shutil.rmtree(folder, ignore_errors=True)
    connection.close()
