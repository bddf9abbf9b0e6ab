import asyncio
import functools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import kit
from kit.commands.train.stop_signals import Stopper
from kit.core.episodes import Episode
from kit.rewards import Bundle
from kit.rewards.base import Batch
from kit.rewards.calling import require_columns
from kit.rewards.scoring import Scorer
from kit.rewards.totals import group_totals

ROW = {"prompt": [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}], "answer": "ab", "level": 2}
TEXTS = ["ab", "", "abcd"]


def scored(*functions, timeout=30):
    return Scorer(Bundle(functions), timeout)(Batch.of([ROW] * 3, TEXTS, [[1], [2], [3]]))


def scores(function, **options):
    return [next(iter(each.scores.values())) for each in scored(function, **options)]


async def async_batch(completions, **_):
    return [len(c[0]["content"]) for c in completions]


async def async_sample(completion):
    return len(completion)


class Callable:
    def __call__(self, completions, scale=1):
        return np.array([len(c) * scale for c in completions], dtype=np.float32)


@pytest.mark.parametrize("function", [
    lambda completions, **kwargs: [len(c[0]["content"]) for c in completions],
    lambda completions, **kwargs: [len(re.findall(".", c)) for c in completions],
    lambda prompts, completions: [len(c[-1].get("content")) * len(prompts[0][-1]["content"]) for c in completions],
    lambda prompts, completions: [len((p + c)[-1]["content"]) for p, c in zip(prompts, completions, strict=True)],
    lambda **kwargs: [len(c) + kwargs["trainer_state"].global_step for c in kwargs["completions"]],
    lambda completion, level, prompt: len(completion) * level / 2 * (prompt == "q"),
    async_batch,
    async_sample,
    Callable(),
    functools.partial(Callable(), scale=1),
])  # fmt: skip
def test_every_way_to_write_one(function):
    assert scores(function) == [2, 0, 4]


@pytest.mark.parametrize(
    "result", [[1], [1, 1, float("nan")], [1, 1, float("inf")], [1, 1, "1"], [1, 1, [1]], 1.0, None]
)
def test_a_bad_result_names_the_function(result):
    def my_reward(completions):
        return result

    with pytest.raises(kit.KitError, match="my_reward returned"):
        scored(my_reward)


def test_a_missing_column_lists_those_that_exist():
    with pytest.raises(kit.KitError, match=r"'levle'.*answer, level"):
        require_columns(kit.Recipe(model=kit.Model("m"), data=kit.Data([]), rewards=[lambda completion, levle: 1]), ROW)


def hang_in_python(completion):
    while not completion:
        pass
    return 1


def hang_in_a_pattern(completions):
    return [bool(c or re.match(r"(a+)+$", "a" * 60 + "b")) for c in completions]


async def hang_waiting(completion):
    await asyncio.sleep(0 if completion else 60)
    return 1


def hang_after_an_alarm(completion):
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.alarm(30)
    signal.alarm(0)
    return bool(completion or re.match(r"(a+)+$", "a" * 60 + "b"))


async def hang_blocking(completion):
    time.sleep(0 if completion else 60)
    return 1


@pytest.mark.parametrize("function", [
    hang_after_an_alarm,
    hang_blocking,
    lambda completions: [len(c) / len(c) for c in completions],
    lambda completion: bool(completion[0]),
    hang_in_python,
    hang_in_a_pattern,
    hang_waiting,
])  # fmt: skip
def test_one_odd_reply_costs_one_score(function):
    results = scored(function, timeout=0.3)
    assert [list(each.scores.values()) for each in results] == [[1], [None], [1]]
    assert [bool(each.failures) for each in results] == [False, True, False]


def test_a_hang_is_given_up_off_the_main_thread_too():
    results = []
    thread = threading.Thread(
        target=lambda: results.extend(scores(lambda completion: completion != "" or time.sleep(5), timeout=0.3))
    )
    thread.start()
    thread.join()
    assert results == [1, None, 1]


def test_waiting_rewards_run_beside_each_other_and_the_rest():
    meeting = threading.Barrier(3, timeout=10)

    async def waiting(completions):
        await asyncio.to_thread(meeting.wait)
        return [1] * 3

    results = scored(waiting, waiting, lambda completions: [meeting.wait() >= 0] * 3)
    assert results[0].scores == {"waiting": 1, "waiting_2": 1, "lambda": 1}


def test_a_process_that_has_called_an_async_reward_exits():
    script = "from tests.unit.rewards.test_own_rewards import *; print(scores(async_sample))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert done.stdout == "[2.0, 0.0, 4.0]\n"


def test_one_blocking_async_reward_does_not_fail_another():
    assert [each.scores["async_sample"] for each in scored(hang_blocking, async_sample, timeout=0.3)] == [2, 0, 4]


def test_rewards_get_copies():
    def of_batch(prompts, completions, completion_ids, tests, trainer_state):
        prompts[0][0]["content"], trainer_state.max_steps = "changed", 0
        return [ids.pop() + own.pop() for ids, own in zip(completion_ids, tests, strict=True)]

    def of_one(completion, completion_ids, tests):
        return completion_ids.pop() + tests.pop()

    row, ids = ROW | {"tests": [10]}, [[1], [2], [3]]
    scorer = Scorer(Bundle([of_batch, of_one, kit.rewards.gate(of_one, when=of_batch)]), 30)
    assert [set(each.scores.values()) for each in scorer(Batch.of([row] * 3, TEXTS, ids))] == [{11}, {12}, {13}]
    assert (ids, row["tests"], row["prompt"][0]["content"], scorer.state.max_steps) == ([[1], [2], [3]], [10], "s", 1)


def test_a_reward_leaves_no_alarm_and_no_other_working_directory():
    here = Path.cwd()

    async def wanders(completion):
        os.chdir("/")

    found = scored(lambda completion: (Path.cwd() == here, os.chdir("/"), signal.alarm(30))[0])
    scored(wanders)
    assert [each.scores["lambda"] for each in found] == [1, 1, 1] and Path.cwd() == here and signal.alarm(0) == 0


@pytest.mark.parametrize(("leave", "status"), [(lambda: 1, 0), (lambda: sys.exit(7), 7), (lambda: 1 / 0, 1)])
def test_a_forked_child_ends_when_it_leaves_the_reward(leave, status):
    def forks(completion):
        child = os.fork()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else leave()

    assert scores(forks) == [status] * 3


def test_terminate_ends_a_rewards_child_while_the_run_listens_for_signals():
    def terminates(completion):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        child.start()
        child.terminate()
        child.join()
        return child.exitcode

    stopper = Stopper(print)
    with stopper.listening(), stopper.between_steps():
        assert scores(terminates) == [-signal.SIGTERM] * 3


@pytest.mark.parametrize(("trouble", "words"), [
    ("ctypes.string_at(0)", r"mine was running \(segmentation fault\), at .*script.py, line 6, in mine"),
    ("os._exit(3)", r"mine was running \(it exited.*script.py, line 5"),
    ("sum(itertools.count())", r"mine is past grpo.reward_timeout.*script.py, line 6, in mine"),
])  # fmt: skip
def test_what_python_cannot_catch_is_named_on_the_terminal(trouble, words):
    Path("script.py").write_text(f"""import ctypes, itertools, os, pathlib
from kit.rewards import Bundle, scoring
from kit.support.log import noise_to

def mine(completion):
    {trouble}

with noise_to(pathlib.Path("log")):
    scoring.Scorer(Bundle([mine]), 0.1)(scoring.Batch(["q"], ["a"]))
""")
    with subprocess.Popen([sys.executable, "script.py"], stderr=subprocess.PIPE, text=True) as script:
        said = next(line for line in script.stderr if line.strip())
        script.kill()
    assert re.search(words, said)


def test_a_bundle_can_be_unpacked_into_a_list():
    bundle = kit.rewards.bundles.correctness()
    longer = Bundle([*bundle, async_sample])
    assert (longer.weights, longer.layout) == ([*bundle.weights, 1], bundle.layout)


def test_logged_metrics_are_averaged_and_extras_stay_with_their_samples():
    def logs(completions, log_metric, log_extra):
        for completion in completions:
            log_metric("size", len(completion))
        log_extra("upper", [completion.upper() for completion in completions])
        return [1 / len(completion) for completion in completions]

    assert [each.logged for each in scored(logs)] == [
        {"size": 3, "upper": "AB"},
        {"size": 3},
        {"size": 3, "upper": "ABCD"},
    ]


def test_an_abstention_gives_no_advantage():
    bundle = Bundle([(async_sample, 2.0), async_batch])
    group = [Episode([], scores={"async_sample": value, "async_batch": None}) for value in (5.0, None, 3.0)]
    assert group_totals(bundle, group) == [10, 8, 6]
