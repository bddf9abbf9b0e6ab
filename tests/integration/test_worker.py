import functools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import kit
from kit.execution.worker import Worker, WorkerPool


def test_errors_crashes_and_hangs_are_named_and_the_next_call_works():
    worker = Worker("The worker")
    first = worker.call(os.getpid)
    assert first == worker.call(os.getpid) != os.getpid()
    with pytest.raises(kit.KitError, match="FileNotFoundError"):
        worker.call(os.stat, "nowhere")
    with pytest.raises(kit.KitError, match="died"):
        worker.call(os.abort)
    second = worker.call(os.getpid)
    with pytest.raises(kit.KitError, match=r"no answer within 0\.2 s"):
        worker.call_within(0.2, os.system, "sleep 60")
    assert len({first, second, worker.call(os.getpid)}) == 3 and not psutil.pid_exists(second)
    worker.close()


def test_preparing_is_not_held_to_a_calls_limit_and_its_failure_is_not_forgotten():
    slow = Worker("The worker", functools.partial(time.sleep, 1.1))
    assert slow.call_within(1, abs, -3) == 3
    slow.close()
    broken = Worker("The worker", functools.partial(os.stat, "nowhere"))
    for _ in range(2):
        with pytest.raises(kit.KitError, match="FileNotFoundError"):
            broken.call(abs, -3)


def test_a_worker_that_loads_something_large_is_kept():
    def load():
        sys.held_by_a_test = b"x" * 400_000_000
        time.sleep(1.1)  # loky looks at the memory once a second
        return os.getpid()

    worker = Worker("The worker")
    assert worker.call(load) == worker.call(os.getpid)
    worker.close()


def test_threads_that_share_a_pool_get_their_own_results_in_order():
    pool, lent = WorkerPool("The worker"), set()

    def negated(worker, number):
        lent.add(worker)
        return worker.call(int.__neg__, number)

    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda start: pool.map(negated, range(start, start + 3)), (0, 10, 20)))
    assert found == [[0, -1, -2], [-10, -11, -12], [-20, -21, -22]]
    for worker in lent:
        worker.close()


@pytest.mark.slow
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
    assert pids.split() and not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
