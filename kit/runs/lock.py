"""The lock that keeps a second process out of a run's or a sweep's folder."""

import contextlib
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from kit.support.errors import UsageError

LOCK_FILES = (".lock", ".lease")
_LEASE_SECONDS = 30.0
_SILENT_SECONDS = 120  # well over the lease, since two machines' clocks differ


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. A process that is killed loses it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire(folder, 0.5, takeover=2 * _LEASE_SECONDS)
    except Timeout:
        raise UsageError(f"Another process is writing {folder}. Wait for it, or use another --out.") from None
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    try:
        if any((folder / name).exists() for name in LOCK_FILES):
            _acquire(folder, 0.1, takeover=0).release()
    except OSError as error:  # a read-only folder cannot be locked either
        return isinstance(error, Timeout) and not _is_abandoned(Path(error.lock_file))
    return False


def _acquire(folder: Path, timeout: float, takeover: float) -> BaseFileLock:
    """Take the lock by flock, or where that is refused by a lease: a file that its holder keeps touching.

    `takeover` is how long to wait for an abandoned lease to run out.
    """
    lock: BaseFileLock = FileLock(folder / ".lock", fallback_to_soft=False)  # its own fallback is for ENOSYS alone
    try:
        lock.acquire(timeout)
    except OSError as error:
        if isinstance(error, Timeout) or error.filename:  # with a name, the file itself cannot be made
            raise
        lock = SoftFileLease(folder / ".lease", lease_duration=_LEASE_SECONDS)
        lock.acquire(takeover if _is_abandoned(folder / ".lease") else timeout)
    return lock


def _is_abandoned(lease: Path) -> bool:
    """Whether a lease's holder has fallen silent on another machine. One on this machine may be only suspended."""
    with contextlib.suppress(FileNotFoundError):
        if owner := SoftFileLease(lease).owner:
            is_here = owner.hostname.partition("?")[0] == socket.gethostname() and Path(f"/proc/{owner.pid}").exists()
            return not is_here and time.time() - lease.stat().st_mtime > _SILENT_SECONDS
    return False
