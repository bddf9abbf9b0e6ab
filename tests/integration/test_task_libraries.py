"""The task libraries, and environments that speak in messages or Gymnasium's tuples, with a scripted model."""

import contextlib
import json
import pickle
import random
import re
import sys
import threading
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from websockets.sync.server import serve

import kit
from kit.rollouts.multi_turn import _as_text
from kit.runs.folder import RunFolder
from kit.support.outage import is_outage
from kit.tasks import reasoning, remote
from tests.integration.test_episodes import first, results, says  # noqa: F401
from tests.support import tiny

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def playing(recipe):
    def made(environment, changes=None):
        settings = {"grpo.steps": 1, "grpo.max_prompt_tokens": 900, "grpo.max_new_tokens": 900, "grpo.max_turns": 3}
        bare = kit.Recipe(model=recipe.model, grpo=recipe.grpo, environment=environment)
        return bare.replace(settings | {"data.held_out": 0} | (changes or {}))

    return made


@pytest.fixture
def script(says):  # noqa: F811
    return says


class Walk:
    def reset(self, *, seed=None, options=None):
        return {"room": seed}, {"exit": "hidden"}

    def step(self, action):
        return [1, 2], 0.25, action == "out", action == "rest", {"exit": "hidden"}


class OldWalk(Walk):
    def step(self, action) -> tuple:
        result = [1, 2], 0.5, action == "out", {}
        return result  # noqa: RET504


class ScoredWalk(Walk):
    def get_reward(self):
        return 7


@pytest.mark.parametrize(("kind", "last", "score", "reason"), [
    (Walk, "out", 0.5, "finished"),
    (Walk, "rest", 0.5, "max_turns"),
    (OldWalk, "on", 1.5, "max_turns"),
    (ScoredWalk, "out", 7, "finished"),
])  # fmt: skip
def test_gymnasiums_step_rewards_add_up_and_its_info_is_never_shown(script, playing, kind, last, score, reason):
    script("on", last)
    run = kit.train(playing(kind), "run", check=False)
    assert (first(run)["rewards"], first(run)["stop_reason"]) == ({kind.__name__: score}, reason)
    assert "room" in json.loads(first(run)["observation"]) and results(run)[0] == "[1, 2]"
    assert "hidden" not in json.dumps(first(run))


def test_numpy_values_are_shown_whole_and_as_json():
    seen = {"board": np.eye(2, dtype=int), "hp": np.int64(3), "alive": np.False_, "big": np.arange(1200)}
    assert json.loads(_as_text(seen)) == {"board": [[1, 0], [0, 1]], "hp": 3, "alive": False, "big": [*range(1200)]}


def test_step_rewards_that_cannot_be_foreseen_stop_the_run(script, playing):
    class Wrapping(Walk):
        def step(self, action):
            return super().step(action)

    script("on")
    recipe = playing(Walk).replace(environment=Wrapping, rewards=[lambda completions, **_: [0] * len(completions)])
    with pytest.raises(kit.KitError, match="Annotate it with `-> tuple`"):
        kit.train(recipe, "run", check=False)


def test_reset_may_return_messages(script, playing):
    class Talk(Walk):
        def reset(self, seed):
            turns = {"system": "Be brief.", "assistant": "Hello.", "user": f"Room {seed}?"}
            return [{"role": role, "content": text} for role, text in [("user", "Hi."), *turns.items()]]

    script("out")
    recipe = playing(Talk, {"data.held_out": 4})
    turns = re.findall(r"<\|im_start\|>(\w+)\n(\w*)", kit.preview(recipe).rows[0]["rendered"])
    assert turns == [("system", "Be"), ("user", "Hi"), ("assistant", "Hello"), ("user", "Room"), ("assistant", "")]
    run = kit.train(recipe, "run")
    assert len({reply["observation"][-1]["content"] for reply in RunFolder.open(run).replies("after")}) == 4
    assert kit.evaluate(run).record["metrics"] == run.evaluation.record["metrics"]


@pytest.mark.parametrize(("share", "held_out", "fails"), [(0.5, 8, True), (0.5, 0, True), (0.05, 8, False)])
def test_an_environment_that_fails_to_start_half_its_episodes_fails_the_check(playing, share, held_out, fails):
    class Flaky(Walk):
        def reset(self, seed):
            if random.Random(seed).random() < share:
                raise OSError("no room")
            return f"Room {seed}."

    errors = kit.check(playing(Flaky, {"data.held_out": held_out}), model=False).errors
    assert ["no room" in error.message for error in errors] == [True] * fails


@pytest.mark.parametrize(("library", "name", "options", "told"), [
    ("reasoning_gym", "leg_count", {}, "nearest are: leg_counting"),
    ("reasoning_gym", "leg_counting", {"legs": 3}, "with these settings.*legs"),
    ("reasoning_gym", "leg_counting", {"seed": 3}, "grpo.seed"),
    ("reasoning_gym", "game_of_life_halting", {}, "pays 1 for the answer"),
    ("textarena", "Sokoban", {}, "nearest are: Sokoban-v0"),
    ("textarena", "TicTacToe-v0", {}, "needs several players"),
    ("openenv", "localhost:8000", {}, "takes a server's URL"),
])  # fmt: skip
def test_a_task_that_cannot_be_trained_on_is_refused(library, name, options, told):
    with pytest.raises(kit.KitError, match=told):
        getattr(kit.tasks, library)(name, **options)


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym.factory", None)
    with pytest.raises(kit.KitError, match=r"install .*\[reasoning-gym\]"):
        kit.tasks.reasoning_gym("leg_counting")


@pytest.mark.parametrize(("reply", "answers"), [
    ("<think><answer>1</answer></think><answer> 2 </answer>", ["2"]),
    ("<answer>\\boxed{2}</answer>", ["\\boxed{2}", "2"]),
    ("So the answer is 2", ["2"]),
    ("<answer>1 2\n3 4</answer>", ["1 2\n3 4"]),
    ("<answer>1</answer><answer>2</answer>", []),
])  # fmt: skip
def test_a_reasoning_answer_is_extracted_before_it_is_scored(reply, answers):
    assert reasoning.readings(reply) == answers


def scored(task, answer):
    question = task()
    question.reset(seed=1)
    question.step(f"<answer>{answer or question.entry['answer']}</answer>")
    return question.get_reward()


def test_an_answer_that_breaks_its_scorer_gets_nothing_and_does_nothing():
    assert [scored(kit.tasks.reasoning_gym("prime_factorization"), each) for each in ("no idea", None)] == [0, 1]
    assert scored(kit.tasks.reasoning_gym("spiral_matrix"), f"open({str(Path('made').resolve())!r}, 'w')") < 0.1
    assert not Path("made").exists()


@pytest.mark.slow
def test_an_answer_that_hangs_its_scorer_gets_nothing(monkeypatch):
    monkeypatch.setattr(reasoning, "_SCORING_SECONDS", 1)
    assert [scored(kit.tasks.reasoning_gym("spiral_matrix"), each) for each in ("9**9**9**9", None)] == [0, 1]


def test_a_reasoning_task_is_held_out_recorded_sent_and_resumed(script, playing):
    script(lambda so_far, copy: f"<answer>{eval(re.search(r'problem: (.*) =', so_far)[1]) + copy % 2}</answer>")
    recipe = playing(kit.tasks.reasoning_gym("chain_sum", min_digits=3), {"data.held_out": 4})
    run = kit.train(pickle.loads(cloudpickle.dumps(recipe)), "run", check=False)
    lines, held_out = tiny.lines(run, "rollouts"), RunFolder.open(run).replies("after")
    assert [line["rewards"] for line in lines[:2]] == [{"chain_sum": 1}, {"chain_sum": 0}]
    assert len({line["observation"] for line in [*lines, *held_out]}) == 3 + 4
    assert len(kit.train(recipe.replace({"grpo.steps": 2}), "run", check=False, resume=True).metrics) == 2
    other = recipe.replace({"grpo.steps": 3}, environment=kit.tasks.reasoning_gym("chain_sum", min_digits=4))
    with pytest.raises(kit.KitError, match=r"environment\.chain_sum"):
        kit.train(other, "run", check=False, resume=True)


def test_textarena_games_that_take_turns_keep_their_own_randomness_and_say_each_thing_once():
    task = pickle.loads(cloudpickle.dumps(kit.tasks.textarena("2048-v0")))
    games, before = [task(), task()], random.getstate()
    rules, same = (game.reset(seed=3) for game in games)
    boards = [[game.step(f"<think>[down]</think>{move}") for game in games] for move in ["left", "up", "right"] * 2]
    assert rules == same and all(one == other for one, other in boards) and random.getstate() == before
    assert not any(rules[:30] in board or "[down]" in board for board, _ in boards)


def test_a_textarena_game_that_swaps_its_reason_and_reward_still_explains_and_scores():
    game = kit.tasks.textarena("Countdown-v0")()
    game.reset(seed=0)
    assert "Invalid action format" in game.step("no idea") and 0 <= game.get_reward() < 1 and game.game.state.done


def test_a_textarena_game_is_trained_on_and_can_be_won(script, playing):
    def halves(so_far, copy):
        low, high = 1, 20
        for hint in re.findall(r"number is (higher|lower)", so_far.partition("<|im_start|>assistant")[2]):
            low, high = ((low + high) // 2 + 1, high) if hint == "higher" else (low, (low + high) // 2 - 1)
        return "No idea." if copy % 2 else f"[{(low + high) // 2}]"

    script(halves)
    recipe = playing(kit.tasks.textarena("GuessTheNumber-v0"), {"grpo.max_turns": 5, "data.held_out": 4})
    assert all(finding.by_design for finding in kit.check(recipe, model=False).findings)
    assert [line["reward"] for line in tiny.lines(kit.train(recipe, "run", check=False), "rollouts")] == [1, 0] * 6


@contextlib.contextmanager
def server(sessions):
    """A server that answers as OpenEnv 0.10.0's does, with so many sessions."""
    free = threading.Semaphore(sessions)

    def schema(connection, request):
        action = {"properties": {"metadata": {}, "guess": {"type": "integer"}}, "required": ["guess"]}
        return connection.respond(200, json.dumps({"action": action})) if request.path == "/schema" else None

    def session(socket):
        def send(kind, **data):
            socket.send(json.dumps({"type": kind, "data": data}))

        if not free.acquire(blocking=False):
            return send("error", code="CAPACITY_REACHED", message="Server at capacity")
        while (message := json.loads(socket.recv()))["type"] != "close":
            if message["type"] == "reset":
                number = message["data"]["seed"]
                send("observation", observation={"text": f"Say {number}.", "metadata": {"a": 1}}, reward=None)
            elif isinstance(guess := message["data"].get("guess"), int):
                send("observation", observation={"text": "No."}, reward=0.25 + (guess == number), done=guess == number)
            else:
                send("error", code="VALIDATION_ERROR", errors=[{"loc": ["guess"], "msg": "Field required"}])
        return free.release()

    with serve(session, "127.0.0.1", 0, process_request=schema) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.socket.getsockname()[1]}"


def test_openenv_episodes_take_turns_at_a_server_with_two_sessions(script, playing):
    script(
        "Hm.", "{}", '{"guess": -1}', lambda so_far, _: json.dumps({"guess": int(re.search(r"Say (\d+)", so_far)[1])})
    )
    with server(2) as url:
        task = pickle.loads(cloudpickle.dumps(kit.tasks.openenv(url)))
        run = kit.train(playing(task, {"grpo.max_turns": 5}), "run", check=False)
    assert [line["rewards"] for line in tiny.lines(run, "rollouts")] == [{"openenv": 1.5}] * 12
    assert [text.rpartition(": ")[2] for text in results(run)] == ["write one JSON object.", "Field required", "No."]
    assert '"guess"' in first(run)["observation"] and "metadata" not in first(run)["observation"]


def test_an_openenv_server_that_is_full_of_others_or_down_is_an_outage(script, playing):
    script("Hm.")
    with server(0) as url, pytest.raises(kit.KitError, match="no session free"):
        kit.train(playing(kit.tasks.openenv(url), {"grpo.steps": 3, "grpo.prompts_per_step": 1}), "run", check=False)
    with pytest.raises(ConnectionError, match=r"no OpenEnv server answers at 127\.0\.0\.1") as raised:
        kit.tasks.openenv(url)().reset(seed=0)
    assert is_outage(raised.value)
    assert any("no OpenEnv server" in each for each in kit.preview(playing(kit.tasks.openenv(url))).warnings)


def test_an_openenv_action_of_one_text_is_the_reply():
    schema = {"properties": {"message": {"type": "string"}, "loud": {"type": "boolean"}}, "required": ["message"]}
    assert remote.action_in("<think>{}</think> Go {north}.", schema) == {"message": "Go {north}."}
