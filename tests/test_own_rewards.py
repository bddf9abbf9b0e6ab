import asyncio
import functools
import re
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import kit
from kit.rewards import Bundle
from kit.rewards.advantages import advantages, group_totals
from kit.rewards.calling import require_columns
from kit.rewards.reward import Batch
from kit.rewards.scoring import Scorer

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
        require_columns(Bundle([lambda completion, levle: 1]), ROW)


def hang_in_python(completion):
    while not completion:
        pass
    return 1


def hang_in_a_pattern(completions):
    return [bool(c or re.match(r"(a+)+$", "a" * 60 + "b")) for c in completions]


async def hang_waiting(completion):
    await asyncio.sleep(0 if completion else 60)
    return 1


@pytest.mark.parametrize("function", [
    lambda completions: [len(c) / len(c) for c in completions],
    lambda completion: bool(completion[0]),
    hang_in_python,
    hang_in_a_pattern,
    hang_waiting,
])  # fmt: skip
def test_one_odd_reply_costs_one_score(function):
    results = scored(function, timeout=0.5)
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
    script = "from tests.test_own_rewards import *; print(scores(async_sample))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert done.stdout == "[2.0, 0.0, 4.0]\n"


def test_an_abstention_gives_no_advantage():
    bundle = Bundle([(async_sample, 2.0), async_batch])
    group = [{"async_sample": value, "async_batch": None} for value in (5.0, None, 3.0)]
    assert advantages([group_totals(bundle, group)], "none") == [[2, 0, -2]]
    assert advantages([[0.1 + 0.2, 0.3, 0.3]], "group") == [[0, 0, 0]]
