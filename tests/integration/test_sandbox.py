"""Each guard is tried against files, processes and a loopback listener that the test itself makes."""

import collections
import os
import signal
import socket
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import psutil
import pytest

import kit
from kit import Sandbox
from kit.sandbox import server


@pytest.fixture(params=server.ISOLATIONS)
def sandbox(request):
    if reason := server.why_not(request.param):
        pytest.skip(f"{request.param}: {reason}")
    return Sandbox(isolation=request.param)


def only_isolation_stops(sandbox, code):
    """The same code works without isolation, so it is the guard that fails it."""
    guarded = sandbox.run(code)
    assert guarded.status == "error" and "Error" in guarded.error, guarded
    assert Sandbox(isolation="none").run(code).ok


def test_it_is_real_python_with_the_standard_library(sandbox):
    code = """
import asyncio, decimal, hashlib, sqlite3, sys, tempfile, threading, zlib
with tempfile.NamedTemporaryFile("w+") as file:
    file.write(input()); file.seek(0); print(file.read(), asyncio.run(asyncio.sleep(0, 1)), end=" ")
threading.Thread(target=lambda: print(sqlite3.connect("a.db").execute("select 2").fetchone()[0], __name__)).start()
"""
    outcome = sandbox.run(code, "héllo\n")
    assert (outcome.status, outcome.stdout) == ("ok", "héllo 1 2 __main__\n"), outcome
    assert sandbox.run("import os; print(os.listdir())").stdout == "[]\n"


def test_a_call_keeps_the_types_of_plain_data(sandbox):
    value = {(1, 2): [2**80, 0.5, b"\0", {"a"}, None, True], "c": collections.Counter("aab"), "f": Fraction(1, 3)}
    returned = sandbox.call("def echo(a, b): return a, b", "echo", value, b="\ud800").value
    assert repr(returned) == repr((value, "\ud800"))


@pytest.mark.parametrize(("code", "error"), [
    ("def f(): return 1 / 0", "ZeroDivisionError"),
    ("def f(:", "SyntaxError"),
    ("def g(): pass", "NameError"),
    ("def f(): return object()", "not plain data"),
    ("def f(): exit(0)", "status 0"),
    ("import ctypes\ndef f(): ctypes.string_at(0)", "status -11"),
    ("import os\ndef f(): os.write(4, b'[[[\\n{\"value\": [\"range\", 1]}\\n'); os._exit(0)", "not plain data"),
])  # fmt: skip
def test_what_goes_wrong_is_said(code, error):
    outcome = Sandbox().call(code, "f")
    assert outcome.status == "error" and error in outcome.error


@pytest.mark.parametrize("action", [
    "open(path).read()",
    "os.listdir(os.path.dirname(path))",
    "open(path, 'a').write('x')",
    "open(path + '.new', 'w')",
    "os.truncate(path, 0)",
    "os.open(path, os.O_RDONLY | os.O_TRUNC)",
    "os.chmod(path, 0o777)",
    "os.utime(path)",
    "os.remove(path)",
    "os.rename(path, path + '.moved')",
    "os.symlink(path, 'link'); open('link').read()",
])  # fmt: skip
def test_it_cannot_touch_the_users_files(sandbox, action):
    Path("mine.txt").write_text("private")
    only_isolation_stops(sandbox, f"import os\npath = {str(Path('mine.txt').resolve())!r}\n{action}")


def test_it_cannot_read_the_users_environment(sandbox, monkeypatch):
    monkeypatch.setenv("MY_PRIVATE_VALUE", "private")
    with subprocess.Popen(["sleep", "30"]) as holder:
        only_isolation_stops(sandbox, f"assert b'private' in open('/proc/{holder.pid}/environ', 'rb').read()")
        holder.kill()
    fresh = Sandbox(isolation=sandbox.isolation, packages=["json"])
    assert "private" not in fresh.run("import os; print(os.environ)").stdout


def test_it_cannot_reach_a_listener(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        only_isolation_stops(sandbox, f"import socket; socket.create_connection({listener.getsockname()})")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local:
        local.bind(f"\0kit-test-{os.getpid()}")
        pair = "socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)"
        only_isolation_stops(sandbox, f"import socket; {pair}[0].sendto(b'x', {local.getsockname()!r})")


def test_it_cannot_signal_or_start_a_process(sandbox):
    with subprocess.Popen(["sleep", "30"]) as other:
        only_isolation_stops(sandbox, f"import os; os.kill({other.pid}, {int(signal.SIGCONT)})")
        other.kill()
    only_isolation_stops(sandbox, "import os; os.kill(os.getppid(), 0)")
    only_isolation_stops(sandbox, "import os; os.fork()")
    only_isolation_stops(sandbox, "import os; os.execv('/bin/true', ['true'])")


@pytest.mark.parametrize(("code", "status"), [
    ("while True: pass", "timeout"),
    ("import time; time.sleep(60)", "timeout"),
    ("x = bytearray(300 * 2**20)", "memory"),
    ("import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))", "error"),
    ("while True: print('x' * 9999)", "output"),
    ("import time\nfor i in range(9): open(str(i), 'w').write('x' * 2**19)\ntime.sleep(9)", "output"),
    ("import _thread as t, time\nt.stack_size(2**16)\nfor _ in range(99): t.start_new(time.sleep, (9,))\ntime.sleep(9)",
     "threads"),
])  # fmt: skip
def test_limits(sandbox, code, status):
    limited = Sandbox(
        isolation=sandbox.isolation, timeout=0.3 if status == "timeout" else 9, memory_mb=200, output_mb=1
    )
    assert limited.run(code).status == status
    assert sandbox.run("import os; assert not os.listdir()").ok


def test_it_does_not_outlive_its_parent(sandbox, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a killed host leaves its scratch folder
    script = f"from kit import Sandbox; s = Sandbox(timeout=60, isolation={sandbox.isolation!r}); s.run('')\n"
    script += "print(flush=True); s.run('import os, time; time.sleep(60)')"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as host:
        host.stdout.readline()
        servers = {"landlock": 1, "bubblewrap": 3}[sandbox.isolation]
        while len(family := psutil.Process(host.pid).children(recursive=True)) <= servers:
            assert host.poll() is None
        host.kill()
    _, alive = psutil.wait_procs(family, timeout=0.5)
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def test_only_allowed_packages_can_be_imported(sandbox):
    code = "import numpy\ndef f(): return int(numpy.arange(4).sum())"
    assert "ModuleNotFoundError" in sandbox.call(code, "f").error
    assert Sandbox(isolation=sandbox.isolation, packages=["numpy"]).call(code, "f").value == 6
    with pytest.raises(kit.KitError, match="'nowhere', which is not an installed package"):
        Sandbox(packages=["nowhere"]).run("")


def test_with_no_isolation_it_refuses_unless_told_by_name(monkeypatch):
    monkeypatch.setattr(server, "why_not", lambda isolation: "not here")
    with pytest.raises(kit.KitError, match=r'landlock: not here.*isolation="none"'):
        kit.rewards.python_tests()(completions=["x = 1"], test_list=[["assert x"]])
    assert Sandbox(isolation="none").run("print(1)").stdout == "1\n"
    (item,) = (item for item in kit.doctor(imports=False).items if item.name == "sandbox")
    assert item.status == "warning"


def test_the_advice_works_on_a_kernel_with_seccomp_alone(monkeypatch):
    why_not = server.why_not
    monkeypatch.setattr(server, "why_not", lambda each: "not here" if each in server.ISOLATIONS else why_not(each))
    with pytest.raises(kit.KitError, match=r'isolation="seccomp".*read and change your files'):
        Sandbox().run("")
    only_isolation_stops(Sandbox(isolation="seccomp"), "import socket; socket.socket()")


def test_it_runs_without_files_in_memory_as_on_macos(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # conda-forge's Python has none either
    assert Sandbox(isolation="none").run("print(input())", "a").stdout == "a\n"
