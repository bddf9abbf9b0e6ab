"""The server: a clean interpreter that forks a confined process for each job.

It passes descriptors on and never reads them, so a fork finds no earlier code or tests in its memory.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import json
import math
import os
import random
import resource
import signal
import site
import socket
import sys
import threading
import traceback
from typing import Any, NoReturn

from . import jobs, landlock, seccomp, testing

# What models' code imports most. A fork then has them at once.
_USUAL = "bisect collections copy dataclasses functools heapq itertools math operator re statistics string typing"
_JOBS = {"run": jobs.run, "call": jobs.call, "tests": testing.tests}
_MOST_DESCRIPTORS = 64
_SET_PARENT_DEATH_SIGNAL = 1


def main() -> None:
    host = socket.socket(fileno=0)
    settings = json.loads(sys.argv[1])
    sys.path[0] = settings["site"]
    sys.argv[:] = ["code.py"]
    sys.set_int_max_str_digits(0)
    site.setquit()  # `exit()`, which -S leaves out
    for name in [*_USUAL.split(), *settings["imports"]]:
        importlib.import_module(name)
    is_confined = settings["isolation"] != "none"
    if is_confined:
        seccomp.give_up_privileges()
        seccomp.free_calls()
        if not os.fork():  # a kernel that refuses the filter must do so now, and not fail every job
            seccomp.restrict()
            os._exit(0)
        if os.wait()[1]:
            sys.exit("the kernel refuses a seccomp filter")
    if settings["isolation"] == "landlock":
        landlock.restrict(settings["readable"], settings["scratch"])
    os.umask(0o077)
    gc.freeze()
    host.send(b"[]")

    parent = os.getpid()
    while True:  # each message is answered before the next is sent, so none run together
        message, descriptors, _, _ = socket.recv_fds(host, 4096, 8)
        if not message:  # the host is gone
            return
        if not (child := os.fork()):
            _be_the_child(json.loads(message), descriptors, parent, is_confined)
        for descriptor in descriptors:
            os.close(descriptor)
        try:
            host.send(b"[]")
            host.recv(1)
        finally:
            ending = _end(child)
        host.send(json.dumps(ending).encode())


def _end(child: int) -> tuple[int, float]:
    """End a child. Returns its exit status and its processor time."""
    os.kill(child, signal.SIGKILL)
    with contextlib.suppress(OSError):  # with no isolation, it may have children
        os.killpg(child, signal.SIGKILL)
    _, status, usage = os.wait4(child, 0)
    return os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime


def _be_the_child(order: dict[str, Any], descriptors: list[int], parent: int, is_confined: bool) -> NoReturn:
    status = 1
    try:
        os.setsid()
        if sys.platform == "linux":
            seccomp.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() == parent:
            _renumber(descriptors)
            _limit(order)
            if is_confined:
                seccomp.restrict()
            status = _work(order["job"])
    finally:
        os._exit(status)


def _renumber(descriptors: list[int]) -> None:
    """Renumber these descriptors as 0, 1, 2 and so on, and close all others."""
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, len(descriptors)) for descriptor in descriptors]
    for number, descriptor in enumerate(moved):
        os.dup2(descriptor, number)
    os.closerange(len(descriptors), max(*moved, *descriptors) + 1)
    sys.stdin = sys.__stdin__ = os.fdopen(0, encoding="utf-8", closefd=False)  # type: ignore[misc]


def _limit(order: dict[str, Any]) -> None:
    limits = {
        resource.RLIMIT_AS: order["memory"],
        resource.RLIMIT_FSIZE: order["output"],
        resource.RLIMIT_CPU: math.ceil(order["seconds"]) + 1,  # in case the host is too busy to keep time
        resource.RLIMIT_NOFILE: _MOST_DESCRIPTORS,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        if kind != resource.RLIMIT_AS or sys.platform == "linux":  # macOS refuses it
            resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    random.seed(0)  # the same code then earns the same score
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(0)


def _work(job: str) -> int:
    with os.fdopen(jobs.REQUEST, "rb") as file:
        request = json.load(file)
    reports = os.fdopen(jobs.REPORT, "w", buffering=1, closefd=False)

    def report(content: Any) -> None:
        reports.write(json.dumps(content) + "\n")

    status = 0
    try:
        _JOBS[job](request, report)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException as error:
        status = 1
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/inside/" not in frame.filename]
        last_line = traceback.format_exception_only(error)
        sys.stderr.write("".join(["Traceback (most recent call last):\n", *traceback.format_list(frames), *last_line]))
        report({"error": last_line[-1].strip()[:1000], "memory": isinstance(error, MemoryError)})
    # As an interpreter ends: programs often do their work in a thread, for its larger stack.
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__):
        with contextlib.suppress(AttributeError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    return status
