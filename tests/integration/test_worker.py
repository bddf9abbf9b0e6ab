import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import kit
from kit.support.worker import Worker


def test_errors_crashes_and_hangs_are_named_and_the_next_call_works():
    worker = Worker("os")
    first = worker.call("getpid")
    assert first == worker.call("getpid") != os.getpid()
    with pytest.raises(kit.KitError, match="FileNotFoundError"):
        worker.call("stat", "nowhere")
    with pytest.raises(kit.KitError, match="died"):
        worker.call("abort")
    second = worker.call("getpid")
    with pytest.raises(kit.KitError, match=r"no answer within 0\.2 s"):
        worker.call("system", "sleep 60", timeout=0.2)
    assert len({first, second, worker.call("getpid")}) == 3 and not psutil.pid_exists(second)
    worker.close()


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 9)"])
def test_it_does_not_run_the_users_script_again_or_outlive_it(ending):
    Path("script.py").write_text(f"""
import os, psutil
from kit import rewards
print("started", rewards.correctness()(completions=["#### sqrt(4)"], answer=["1+1"]))
print(*(child.pid for child in psutil.Process().children(recursive=True) if "tracker" not in str(child.cmdline())))
{ending}
""")
    done = subprocess.run([sys.executable, "-u", "script.py"], capture_output=True, text=True, timeout=120)
    started, pids = done.stdout.splitlines()
    assert started == "started [1.0]" and done.returncode == (-signal.SIGKILL if ending else 0)
    workers = [psutil.Process(int(pid)) for pid in pids.split() if psutil.pid_exists(int(pid))]
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert len(pids.split()) >= 3 and not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
