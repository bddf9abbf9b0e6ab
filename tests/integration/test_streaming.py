"""Episodes do not wait for each other, groups are scored as they end, and timing changes no result.

A test that needs overlap waits for an event that only overlap can bring, so none of them measures time.
"""

import asyncio
import random
import signal
import threading
import time
from types import SimpleNamespace

import pytest

import kit
from kit.backends.sampling.batching import Pending, alike, waves
from kit.core.protocols import Request, SamplingParams
from kit.core.ranks import Ranks
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat
from kit.rewards.calling import require_columns
from kit.rewards.scoring import Scorer
from kit.rollouts import rollout_for
from kit.rollouts.collector import Collector
from tests import scripted

PATIENCE = 20


class GroupByGroup(scripted.Sampler):
    """Each iteration ends one group. `before` is called with each but the first."""

    before = staticmethod(lambda number: None)
    order = staticmethod(list)

    def _decode(self, batch):
        for i, number in enumerate(self.order(sorted({scripted.place_of(request)[0] for request, _ in batch}))):
            if i:
                self.before(number)
            yield from super()._decode([each for each in batch if scripted.place_of(each.request)[0] == number])


@pytest.fixture
def collect(recipe, model):
    def collected(rows=2, size=2, kind=GroupByGroup, order=list, before=None, changes=None, **fields):
        changed = recipe.replace(
            {"grpo.max_new_tokens": 400, "grpo.max_prompt_tokens": 400} | (changes or {}), **fields
        )
        chat = ChatFormat.load(str(model), None, None, None)
        sampler = kind(scripted.Policy(chat), scripted.Script())
        sampler.order, sampler.before = order, before or sampler.before
        collector = Collector(rollout_for(changed, chat), sampler, Scorer(changed.rewards, PATIENCE), Ranks())
        rows = [{"prompt": [{"role": "user", "content": f"q{n}"}], "n": n, "seed": n} for n in range(rows)]
        return collector.collect(rows, size, SamplingParams.of(changed.grpo), 7)

    return collected


def nothing(completion):
    return 0


def results(batch):
    return [[(e.token_ids, e.scores, e.observation) for e in group.episodes] for group in batch.groups]


def test_an_episode_plays_to_its_end_while_another_waits_for_its_tool(collect):
    other_has_ended = threading.Event()

    class Game:
        turns, was_overtaken = 0, False

        def reset(self, n):
            self.n = n

        def step(self, reply):
            self.turns += 1
            if self.n == 0:
                self.was_overtaken = other_has_ended.wait(PATIENCE)
            elif self.turns < 4:
                return "Go on."
            return other_has_ended.set()

        def get_reward(self):
            return self.turns + 10 * self.was_overtaken

    batch = collect(size=1, environment=Game, rewards=[nothing])
    assert [group.episodes[0].reward for group in batch.groups] == [11, 4]
    assert (batch.stats.completions, batch.stats.calls) == (2, 4)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_group_is_scored_while_others_sample_and_sampling_goes_on_meanwhile(collect, is_async):
    is_scoring, has_sampled, threads = threading.Event(), threading.Event(), set()

    def waiting(completion):
        threads.add(threading.current_thread())
        is_scoring.set()
        return has_sampled.wait(PATIENCE)

    async def waiting_elsewhere(completion):
        return await asyncio.to_thread(waiting, completion)

    class Patient(GroupByGroup):
        def _decode(self, batch):
            yield from scripted.Sampler._decode(self, batch[:2])
            deadline = time.monotonic() + PATIENCE
            while not is_scoring.wait(0.001) and time.monotonic() < deadline:
                yield
            assert is_scoring.is_set()
            has_sampled.set()
            yield from scripted.Sampler._decode(self, batch[2:])

    batch = collect(kind=Patient, rewards=[waiting_elsewhere if is_async else waiting])
    assert [episode.reward for group in batch.groups for episode in group.episodes] == [1] * 4
    assert is_async or threads == {threading.main_thread()}  # where it may use signals


def test_a_reward_in_trls_batch_form_gets_the_whole_round_in_order(collect):
    calls = []

    def whole(completions, n):
        calls.append(n)
        return n

    def one(completion, n):
        return {"half": n / 2}

    batch = collect(rows=3, order=reversed, rewards=[whole, one, kit.rewards.gate(one, when=whole)])
    assert calls == [[0, 0, 1, 1, 2, 2]] * 2
    assert list(batch.groups[2].episodes[0].scores.items())[:3] == [("whole", 2), ("one", 1), ("one/half", 1)]


def test_the_order_in_which_groups_end_changes_no_draw(collect):
    class Dice:
        def reset(self):
            return str(random.random())

    def noisy(completion):
        return random.random()

    forwards, backwards = (collect(3, order=order, environment=Dice, rewards=[noisy]) for order in (list, reversed))
    assert results(forwards) == results(backwards)
    assert len({str(episode) for group in results(forwards) for episode in group}) == 6
    assert len({scores["noisy"] for group in results(forwards) for _, scores, _ in group}) == 6


@pytest.mark.parametrize("seats", [1, 3, None])
def test_no_more_environments_are_open_than_there_are_seats(collect, seats):
    opened, most = set(), []

    class Seat:
        def reset(self):
            opened.add(self)
            most.append(len(opened))
            first = random.random()
            time.sleep(0.002)  # another episode's step would draw here, if it could
            return f"{first} {random.random()}"

        def step(self, reply):
            random.random()

        def get_reward(self):
            return self in opened

        def close(self):
            opened.remove(self)

    batch = collect(3, 4, changes={"grpo.max_environments": seats}, environment=Seat, rewards=[nothing])
    assert max(most) == (seats or 12) and not opened
    assert all(episode.reward == 1 for group in batch.groups for episode in group.episodes)
    assert [len({episode.observation for episode in group.episodes}) for group in batch.groups] == [1, 1, 1]


def test_a_reward_that_needs_the_open_environment_cannot_have_a_cap(recipe):
    capped = recipe.replace({"grpo.max_environments": 2}, environment=scripted.OneMore, rewards=[lambda environment: 1])
    with pytest.raises(kit.KitError, match="Move that into the environment's get_reward"):
        require_columns(capped, [])


def interrupt(_):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("trouble", "error"), [(interrupt, KeyboardInterrupt), (lambda _: 1 / 0, ZeroDivisionError)])
def test_environments_are_closed_when_sampling_is_interrupted_or_fails(collect, trouble, error):
    closed = []

    class Closing:
        def close(self):
            closed.append(self)

    with pytest.raises(error):
        collect(before=trouble, environment=Closing, rewards=[kit.rewards.rouge()])
    assert len(set(closed)) == len(closed) == 4


def test_a_tools_stop_iteration_is_an_error_like_any_other(collect):
    class Empty:
        def step(self, reply):
            return next(iter(()))

    (group,) = collect(1, environment=Empty, rewards=[nothing]).groups
    assert all("StopIteration" in episode.failures["(environment)"] for episode in group.episodes)


def test_a_wave_holds_whole_groups_with_one_set_of_params():
    def pending(prompt, seed, tokens=5, temperature=1.0):
        return Pending(Request([prompt], SamplingParams(tokens, temperature), seed), None)

    batch = [pending(1, 0), pending(1, 1), pending(2, 2, tokens=4), pending(3, 3), pending(3, 4), pending(3, 5, 5, 0)]
    assert [[each.request.seed for each in wave] for wave in waves(alike(batch), 4)] == [[0, 1, 2], [3, 4], [5]]


@pytest.mark.parametrize("kind", ["step", "tool"])
def test_an_episode_that_waits_behind_anothers_blocking_call_is_left_out_and_not_blamed(collect, kind, monkeypatch):
    calls, release = iter(range(100)), threading.Event()

    async def wait() -> str:
        """Waits."""
        if next(calls) == 0:
            release.wait(PATIENCE)
        return "done"

    class Game:
        async def step(self, reply):
            await wait()

    fields = {"environment": Game}
    if kind == "tool":
        turn = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "wait", "arguments": {}}}]}
        monkeypatch.setattr(ToolFormat, "read", lambda *_: SimpleNamespace(message=turn, problem=None))
        fields = {"tools": [wait]}
    try:
        changes = {"grpo.tool_timeout": 0.5, "grpo.max_turns": 2}
        (group,) = collect(1, 4, changes=changes, rewards=[nothing], **fields).groups
    finally:
        release.set()
    left_out = [episode for episode in group.episodes if episode.is_void]
    assert len(left_out) == 3 and all("blocked the event loop" in str(each.failures) for each in left_out)
