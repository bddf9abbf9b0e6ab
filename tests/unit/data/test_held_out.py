"""What counts as one prompt or one task, and that training never meets a held-out one."""

import itertools
import json
import random

import pytest

import kit
from kit.commands.preflight import resetter
from kit.data.examples import worked_examples
from kit.data.same_question import question_in
from kit.data.seen_prompts import RecipePromptFormat, SeenPrompts, signatures_of
from kit.data.splits import Prompts
from kit.rendering.chat_format import ChatFormat
from tests import scripted
from tests.support import tiny


def question(text):
    return question_in([{"role": "user", "content": text}], {})


@pytest.mark.parametrize("texts", [
    ("Who won", "Who won?", "who won ?", "Who won?!", "Who won...", "Who won\N{HORIZONTAL ELLIPSIS}", "Who won:"),
    ("What is 5", "What is 5?", "What is 5.", "What is 5 ?"),
    ("What is 5!", "What is 5!?", "What is 5!."),
    ("What is f(2)", "What is f(2)?"),
    ("谁赢了", "谁赢了。", "谁赢了\N{FULLWIDTH QUESTION MARK}"),
    ("कौन जीता", "कौन जीता।"),
    ("من فاز", "من فاز؟"),
    ("Ποιος κέρδισε", "Ποιος κέρδισε\N{GREEK QUESTION MARK}"),
    ("Quién ganó", "¿Quién ganó?"),
    ('Label "I lost it". Be brief.', 'Label "I lost it!". Be brief.'),
    ("City?\nA. Oslo\nB. Lima\n\nBe brief.", "City\nA. Lima\nB. Oslo.\n\nBe brief."),
    ("City? (a) Oslo, (b) Lima, or (c) Rome. Be brief.", "City: (a) Rome, (b) Oslo, or (c) Lima. Be brief."),
    ("Sum? 1) 2.5 2) 1 3) 7", "Sum? 1) 7 2) 2.5 3) 1"),
    ("Which?\nA. plan B. now\nB. plan C", "Which?\nA. plan C\nB. plan B. now"),
])  # fmt: skip
def test_these_are_one_question(texts):
    assert len(set(map(question, texts))) == 1


@pytest.mark.parametrize("texts", [
    ("What is 5", "What is 5!", "What is 5!!", "What is 5%", "What is 5..."),
    ("Expand n", "Expand n!"),
    ("Close ([", "Close ([]", "Close ([])", "Close ("),
    ("Fix x = 1", "Fix x = 1;"),
    ("Fix def f()", "Fix def f():"),
    ("Match `ab? c`", "Match `ab c`"),
    ("Is 1.5 big", "Is 15 big"),
    ("X . .\n. O .", ". X .\n. O .", "X . .\nO . .", ". . X\n. O ."),
    ("City?\nA. Oslo\nB. Lima", "City?\nA. Oslo\nB. Rome", "Town?\nA. Oslo\nB. Lima"),
    ("1. Al beats Bo\n2. Cy beats Di", "1. Al beats Di\n2. Cy beats Bo"),
])  # fmt: skip
def test_these_are_different_questions(texts):
    assert len(set(map(question, texts))) == len(texts)


@pytest.fixture
def read(recipe):
    def prompts(rows=None, environment=None, was_same_game=False, seen=None, **fields):
        changes = {"rewards": [lambda completion: 0], "grpo.max_prompt_tokens": 300, "environment": environment}
        changed = recipe.replace(changes | {"data": kit.Data(rows or [{"prompt": ""}], **fields)})
        chat = ChatFormat()
        return Prompts(changed, chat, reset=resetter(changed, chat), was_same_game=was_same_game, seen=seen)

    return prompts


def drawn(prompts, count=100, start=0):
    return list(itertools.islice(prompts.stream(start), count))


def twins(choices=False):
    if choices:
        orders = (["yes", "no"], "A"), (["no", "yes"], "B")
        return [{"question": f"Item {i}", "choices": c, "answer": a, "id": i} for i in range(40) for c, a in orders]
    return [{"question": f"Name item {i}{end}", "id": i} for i in range(40) for end in ("", "?")]


def ids(rows):
    return [row["id"] for row in rows]


@pytest.mark.parametrize("template", [None, "Q: {prompt} Be brief.", "{prompt}\n{choices}"])
@pytest.mark.parametrize("choices", [False, True])
def test_one_question_is_held_out_once_and_never_trained_on(read, choices, template):
    prompts = read(twins(choices), template=template, context=[])
    held = ids(prompts.held_out)
    assert len(held) == len(set(held)) == 8 and set(ids(drawn(prompts))) == set(range(40)) - set(held)


def test_a_held_out_source_and_an_earlier_run_know_a_question_in_another_form(read, recipe):
    rows = twins()
    assert set(ids(drawn(read(rows[::2], held_out_source=rows[1:20:2], held_out=2)))) == set(range(10, 40))
    wording = RecipePromptFormat.of(recipe.replace(rewards=[lambda completion: 0]))
    trained = SeenPrompts(mark for row in drawn(read(rows[1:72:2], held_out=0)) for mark in signatures_of(row, wording))
    assert ids(read(rows[::2], seen=trained).held_out) == [36, 37, 38, 39]
    assert ids(read(rows, seen=trained, held_out=0).unseen()) == [36, 37, 38, 39]


def game(tasks, has_secret=False):
    class Game:
        resets = closes = 0

        def reset(self, seed):
            Game.resets += 1
            self.secret = seed if has_secret else None
            return Game.task(seed)

        @staticmethod
        def task(seed):
            return f"Task {random.Random(seed).randrange(tasks)}"

        def step(self, reply):
            return None

        def close(self):
            Game.closes += 1

    return Game


def endless_seeds():
    yield from ({"seed": seed} for seed in itertools.count())


@pytest.mark.parametrize("rows", [None, [{"seed": seed} for seed in range(300)], endless_seeds])
@pytest.mark.parametrize(("tasks", "held_out"), [(3, 1), (20, 4)])
def test_a_fifth_of_few_tasks_are_held_out_once_each_and_never_trained_on(read, rows, tasks, held_out):
    kind = game(tasks)
    prompts = read(rows, kind)
    held, trained = [kind.task(row["seed"]) for row in prompts.held_out], drawn(prompts, 110)
    assert len(held) == len(set(held)) == held_out and not prompts.is_same_game
    assert {kind.task(row["seed"]) for row in trained} == {f"Task {i}" for i in range(tasks)} - set(held)
    assert drawn(read(rows, kind), 10, start=100) == trained[100:]
    assert kind.resets == kind.closes


def test_many_tasks_keep_their_seeds_and_cost_one_reset_for_each_episode(read):
    kind = game(10**9)
    prompts = read(None, kind)
    assert [row["seed"] for row in prompts.held_out] == list(range(128)) and kind.resets < 170
    kind.resets = 0
    assert len(drawn(prompts, 10, start=10**6)) == kind.resets == 10


def test_rows_with_prompts_of_their_own_need_no_reset(read):
    kind = game(3)
    prompts = read([{"prompt": f"Level {i}"} for i in range(50)], kind)
    assert len(prompts.held_out) == 10 and drawn(prompts) and kind.resets == 0 and not prompts.is_same_game


def test_rows_whose_hidden_columns_differ_are_one_task_if_they_open_alike(read):
    kind = type("Levels", (), {"reset": lambda self, id: f"Level {id % 10}"})
    prompts = read([{"id": i} for i in range(100)], kind)
    held = [i % 10 for i in ids(prompts.held_out)]
    assert len(held) == 2 and {i % 10 for i in ids(drawn(prompts))} == set(range(10)) - set(held)


def test_a_game_whose_openings_tell_nothing_is_held_out_by_seed(read):
    clock = itertools.count()
    unseeded = type("Unseeded", (), {"reset": lambda self: f"Table {next(clock)}"})
    for kind in (game(1), game(1, has_secret=True), game(3, has_secret=True), unseeded):
        prompts = read(None, kind)
        assert [row["seed"] for row in prompts.held_out] == list(range(128)) and prompts.record["same_game"]


def test_a_run_that_held_out_seeds_goes_on_doing_so(read):
    resumed = read(None, game(20), was_same_game=True)
    assert len(resumed.held_out) == 128 and resumed.is_same_game
    assert read(None, game(20)).fingerprint != read(None, game(30)).fingerprint  # so other tasks are not resumed


def test_the_warm_start_avoids_held_out_tasks(read, recipe):
    prompts = read(None, kind := game(20))
    data = kit.Data([{"prompt": f"Task {i}.", "solution": "Done", "id": i} for i in range(20)])
    changed = recipe.replace(environment=kind, rewards=[lambda completion: 0], warm_start=kit.WarmStart(data=data))
    examples = worked_examples(changed, ChatFormat(), prompts.held_out, prompts.held_out_tasks)
    left = {f"Task {i}" for i in ids(drawn(examples))}
    assert len(left) == 16 and left.isdisjoint(kind.task(row["seed"]) for row in prompts.held_out)


def test_a_run_from_another_holds_out_no_task_that_its_parent_trained_on(recipe, monkeypatch, no_charts):
    scripted.install(monkeypatch, lambda chat, request, copy: chat.encode_reply("x" * (copy + 1)))
    changed = kit.Recipe(model=recipe.model, grpo=recipe.grpo, environment=game(20), rewards=[lambda completion: 0])
    changed = changed.replace({"grpo.steps": 4, "grpo.max_prompt_tokens": 99})
    parent = kit.train(changed.replace({"data.held_out": 0}), "a", check=False)
    child = kit.train(changed, "b", check=False, parent=parent)
    seen = {line["observation"] for run in (parent, child) for line in tiny.lines(run, "rollouts")}
    held = [json.loads(line)["observation"] for line in (child.path / "replies/after.jsonl").read_text().splitlines()]
    assert held and seen.isdisjoint(held)
