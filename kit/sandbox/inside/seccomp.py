"""seccomp: the only system calls that sandboxed code may make. Any other fails with EPERM."""

import ctypes
import errno
import functools
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

libc = ctypes.CDLL(None, use_errno=True)

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Each call's number on those two. None of them opens a socket, starts a process or changes a file's metadata.
_FREE = {
    "read": (0, 63), "write": (1, 64), "readv": (19, 65), "writev": (20, 66), "pread64": (17, 67),
    "pwrite64": (18, 68), "lseek": (8, 62), "close": (3, 57), "fstat": (5, 80), "newfstatat": (262, 79),
    "statx": (332, 291), "stat": (4, None), "lstat": (6, None), "access": (21, None), "faccessat": (269, 48),
    "faccessat2": (439, 439), "readlink": (89, None), "readlinkat": (267, 78), "getdents64": (217, 61),
    "getcwd": (79, 17), "chdir": (80, 49), "fchdir": (81, 50), "rmdir": (84, None), "unlink": (87, None),
    "unlinkat": (263, 35), "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    "ftruncate": (77, 46), "fsync": (74, 82), "fdatasync": (75, 83), "dup": (32, 23), "dup2": (33, None),
    "dup3": (292, 24), "pipe": (22, None), "pipe2": (293, 59), "getsockname": (51, 204), "recvfrom": (45, 207),
    "poll": (7, None), "ppoll": (271, 73), "select": (23, None), "pselect6": (270, 72), "epoll_create1": (291, 20),
    "epoll_ctl": (233, 21), "epoll_wait": (232, None), "epoll_pwait": (281, 22), "brk": (12, 214),
    "munmap": (11, 215), "mmap": (9, 222), "mremap": (25, 216), "mprotect": (10, 226), "madvise": (28, 233),
    "futex": (202, 98), "set_robust_list": (273, 99), "rseq": (334, 293), "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123), "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135),
    "rt_sigreturn": (15, 139), "sigaltstack": (131, 132), "restart_syscall": (219, 128), "alarm": (37, None),
    "setitimer": (38, 103), "getitimer": (36, 102), "pause": (34, None), "nanosleep": (35, 101),
    "clock_nanosleep": (230, 115), "clock_gettime": (228, 113), "clock_getres": (229, 114),
    "gettimeofday": (96, 169), "time": (201, None), "times": (100, 153), "getrusage": (98, 165),
    "getrlimit": (97, 163), "getpid": (39, 172), "getppid": (110, 173), "gettid": (186, 178), "getuid": (102, 174),
    "geteuid": (107, 175), "getgid": (104, 176), "getegid": (108, 177), "uname": (63, 160), "sysinfo": (99, 179),
    "getrandom": (318, 278), "exit": (60, 93), "exit_group": (231, 94),
}  # fmt: skip
_CLONE3 = 435
_CLONE_THREAD = 0x10000
_ALL = 0xFFFFFFFF
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_SET_SECCOMP, _SET_NO_NEW_PRIVS = 22, 38


class _Only(NamedTuple):
    """A call that is allowed when one argument, under a mask, has one of some values."""

    numbers: tuple[int, int | None]
    argument: int
    values: Sequence[int]
    mask: int = _ALL


def _conditional(pid: int) -> dict[str, _Only]:
    # Early Landlock does not see that opening for reading alone, with O_TRUNC, empties a file.
    modes = [os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_WRONLY | os.O_TRUNC, os.O_RDWR | os.O_TRUNC]
    return {
        "open": _Only((2, None), 1, modes, os.O_ACCMODE | os.O_TRUNC),
        "openat": _Only((257, 56), 2, modes, os.O_ACCMODE | os.O_TRUNC),
        "mkdir": _Only((83, None), 1, [0o700], 0o700),  # so that the folder can be measured and removed
        "mkdirat": _Only((258, 34), 2, [0o700], 0o700),
        "clone": _Only((56, 220), 0, [_CLONE_THREAD], _CLONE_THREAD),
        "kill": _Only((62, 129), 0, [pid]),
        "tgkill": _Only((234, 131), 0, [pid]),
        "prlimit64": _Only((302, 261), 0, [0]),
        "socketpair": _Only((53, 199), 0, [1]),  # AF_UNIX, for asyncio
        "sendto": _Only((44, 206), 5, [0]),  # with no address
        "fcntl": _Only((72, 25), 1, [0, 1, 2, 3, 4, 5, 6, 7, 1030]),  # not F_SETOWN, which sends signals
        "ioctl": _Only((16, 29), 1, [0x5401, 0x5421, 0x5450, 0x5451]),  # TCGETS, FIONBIO, FIONCLEX, FIOCLEX
    }


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, *arguments: int) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, [*arguments, 0, 0, 0, 0][:4])))


def give_up_privileges() -> None:
    """Drop all capabilities, with which root could raise its own limits."""
    prctl(_SET_NO_NEW_PRIVS, 1)
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    checked(libc.capset(header, bytes(24)))


def restrict() -> None:
    program = free_calls()
    for rule in _conditional(os.getpid()).values():
        if (number := rule.numbers[_column()]) is not None:
            tests = [_step(_IF_EQUAL, value, len(rule.values) - i) for i, value in enumerate(rule.values)]
            body = [_step(_LOAD, 16 + 8 * rule.argument), _step(_AND, rule.mask), *tests]
            body += [_step(_RETURN, _FAIL | errno.EPERM), _step(_RETURN, _ALLOW)]
            program += _step(_IF_EQUAL, number, otherwise=len(body)) + b"".join(body)
    program += _step(_RETURN, _FAIL | errno.EPERM)
    steps = ctypes.create_string_buffer(program)
    described = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(steps)))
    prctl(_SET_SECCOMP, 2, ctypes.addressof(described))


@functools.cache
def free_calls() -> bytes:
    """The part of the filter that is the same in every process."""
    steps = [_step(_LOAD, 4), _step(_IF_EQUAL, ARCHITECTURES[os.uname().machine], 1)]
    steps += [_step(_RETURN, _FAIL | errno.EPERM), _step(_LOAD, 0)]
    # A filter cannot read clone3's flags. Told that there is no such call, libc uses clone.
    steps += [_step(_IF_EQUAL, _CLONE3, otherwise=1), _step(_RETURN, _FAIL | errno.ENOSYS)]
    for numbers in _FREE.values():
        if (number := numbers[_column()]) is not None:
            steps += [_step(_IF_EQUAL, number, otherwise=1), _step(_RETURN, _ALLOW)]
    return b"".join(steps)


def _column() -> int:
    return list(ARCHITECTURES).index(os.uname().machine)


def _step(operation: int, value: int, then: int = 0, otherwise: int = 0) -> bytes:
    """One BPF instruction. `then` and `otherwise` are how many to skip."""
    return struct.pack("HBBI", operation, then, otherwise, value)
