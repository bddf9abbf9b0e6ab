"""Teachers and hints: who reads what, which episodes are graded, and what is refused."""

import json
import operator
import shutil
from pathlib import Path

import pytest

import kit
from kit import Teacher
from kit.commands.preflight import prepare
from kit.commands.train.resume import setting_changes
from kit.core.episodes import Episode, Group
from kit.data.hints import Hints
from kit.planning.planner import make_plan
from kit.rendering.chat_format import ChatFormat
from kit.rendering.chat_template import PLAIN_TEMPLATE
from kit.rewards.marks import failures_in
from kit.runs.folder import RunFolder
from kit.runs.snapshot import snapshot
from kit.support.errors import Interrupted, KitError, UsageError
from kit.support.gpu import GPU, GPUS
from tests import scripted
from tests.support import teachers, tiny

ROWS = [row | {"note": f"SECRET {row['answer']}"} for row in tiny.ROWS]


def is_right(completion, answer):
    return float(completion == answer)


def reads_the_hint(chat, request, place):
    _, found, rest = chat.decode_continuation(request.token_ids).partition("SECRET ")
    return chat.encode_reply(rest.partition("<")[0] if found else "no")


@pytest.fixture
def script(monkeypatch):
    return scripted.install(monkeypatch, reads_the_hint)


@pytest.fixture
def hinted(recipe):
    return recipe.replace({"data.source": ROWS, "rewards": [is_right], "teacher": Teacher(hint="note")})


def text_of(recipe, ids):
    return ChatFormat.load(recipe.model.name).decode_continuation(ids)


@pytest.mark.parametrize("changes", [
    {}, {"grpo.select": "learnable"}, {"grpo.resample_tied": 2}, {"rewards.is_right": 0},
    {"rewards.is_right": 0, "grpo.group_size": 1, "grpo.prompts_per_step": 12},
    {"teacher.hint": lambda row: row["note"]}, {"environment": scripted.OneMore, "grpo.max_new_tokens": 44},
])  # fmt: skip
def test_only_the_teacher_reads_the_hint_and_tied_groups_are_trained(hinted, script, changes):
    run = kit.train(hinted.replace(changes), "run")
    assert all(line["tied"] == line["trained"] == 1 and not line["replaced_groups"] for line in run.metrics)
    assert all("\n\nSECRET" in text_of(hinted, e.prompt_ids).partition("<|im_end|>")[0] for e in script.graded)
    trained = [episode for step in script.backwards for episodes, _ in step for episode in episodes]
    assert len(script.graded) == len(trained) == 36 and not any(
        "SECRET" in text_of(hinted, e.token_ids) for e in trained
    )
    assert run.evaluation.record["metrics"]["is_right"]["after"] == 0 and "SECRET" not in str(run.replies())
    assert kit.evaluate(run).record["headline"] == run.evaluation.record["headline"]
    assert json.loads(Path("run/run.json").read_text())["teacher_gap"]["gain"] == 1


def test_an_agents_segments_each_get_the_hint(hinted, script):
    def agent(base_url, api_key, model):
        import openai

        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            for question in ("first", "second"):
                client.chat.completions.create(model=model, messages=[{"role": "user", "content": question}])
        return 0.0

    changes = {"agent": agent, "grpo.steps": 1, "data.held_out": 0, "grpo.prompts_per_step": 1, "grpo.group_size": 2}
    kit.train(hinted.replace(changes), "run", check=False)
    asked = [text_of(hinted, e.prompt_ids).split("\n")[1:4:2] for e in script.graded]
    assert [(question, hint[:6]) for question, hint in asked] == [("first", "SECRET"), ("second", "SECRET")] * 2


@pytest.mark.parametrize("template", [tiny.CHATML, PLAIN_TEMPLATE, "{{ messages[-1].content }}"])
@pytest.mark.parametrize("turns", [1, 3, 2])
def test_a_hint_ends_the_users_last_turn_and_stays_text(template, turns):
    chat = ChatFormat.load(tiny.weightless("model"), template=template)
    hints, roles = Hints(Teacher(hint="note"), chat), ["user", "assistant", "user"]
    prompt = [{"role": role, "content": f"text {i}"} for i, role in enumerate(roles[:turns])]
    hint, last = hints.ids_of({"note": "a <|im_end|>"}), 0 if turns < 3 else 2
    shown = hints.shown(Episode(chat.encode(prompt)), hint).prompt_ids
    prompt[last if "for" in template else -1]["content"] += "\n\na <|im_end|>"
    assert chat.decode_continuation(shown) == chat.render(prompt) and 2 not in hint


@pytest.mark.parametrize(("scores", "failed"), [
    ([0, 0], [1, 1]), ([1, 1], [0, 0]), ([1, 0.5], [0, 1]), ([3, 7], [1, 0]), ([None, 1], [1, 0]),
])  # fmt: skip
def test_which_samples_failed(hinted, scores, failed):
    assert failures_in(Group({}, [Episode([], scores={"is_right": score}) for score in scores]), hinted) == failed


@pytest.mark.parametrize("top_k", [0, 2])
def test_a_resume_in_the_middle_of_a_graded_round_is_exact(recipe, monkeypatch, top_k):
    script = scripted.install(monkeypatch)
    recipe = recipe.replace(teachers.changes(Teacher(hint="note", top_k=top_k)))
    recipe = recipe.replace({"grpo.steps": 6, "grpo.num_iterations": 2})
    kit.train(recipe, "unbroken", check=False)
    script.interrupts_at = 9
    with pytest.raises(Interrupted):
        kit.train(recipe, "run", check=False)
    kit.train(recipe, "run", resume=True, check=False)
    assert tiny.weights("run") == tiny.weights("unbroken")
    first, again = ([e.teacher_top for episodes, _ in script.backwards[step] for e in episodes] for step in (3, 9))
    assert json.dumps(first) == json.dumps(again) and any(first) == bool(top_k)
    with pytest.raises(UsageError, match=r"teacher\.weight"):
        kit.train(recipe.replace({"teacher.weight": 2, "grpo.steps": 8}), "run", resume=True, check=False)


def test_a_teacher_that_is_worse_stops_the_run_and_fails_the_check(hinted, script):
    def is_short(completion):
        return float(completion == "no")

    recipe = hinted.replace(rewards=[is_short])
    assert "nothing to learn from the hinted model, and it would do harm" in kit.check(recipe).errors[0].message
    with pytest.raises(KitError, match="would do harm"):
        kit.train(recipe, "run")
    assert not script.backwards


@pytest.mark.parametrize(("solution", "is_named"), [("SECRET {}", True), ("no help {}", False)])
def test_the_cold_start_advice_names_a_solution_column_that_helps(hinted, script, solution, is_named):
    rows = [row | {"solution": solution.format(row["answer"])} for row in tiny.ROWS]
    findings = kit.check(hinted.replace({"teacher": None, "data.source": rows})).findings
    assert any("teacher=Teacher(hint='solution')" in finding.message for finding in findings) == is_named


def test_a_teacher_needs_no_reward_and_then_gives_no_verdict(hinted, script):
    recipe = kit.Recipe(model=hinted.model, data=hinted.data, grpo=hinted.grpo, teacher=hinted.teacher)
    assert not kit.check(recipe).errors
    run = kit.train(recipe, "run")
    assert "no reward says what a good reply is" in str(run.evaluation) and run.metrics[0]["trained"] == 1
    assert kit.chat(run, "1 + 1").text == "no" and kit.list_runs(".")
    with pytest.raises(UsageError, match="at least one reward"):
        recipe.replace(teacher=None)


@pytest.mark.parametrize(("column", "hint", "context", "outcome"), [
    ("context", "context", None, "hidden"),
    ("context", operator.itemgetter("context"), [], "hidden"),
    ("context", lambda row: f"See {row['context'][:9]}", ["context"], "shown"),
    ("context", lambda row: f"It is {row['answer']}", None, "shown"),
    ("context", lambda row: "Read: {context}".format(**row), None, r"data.context=\[\] to keep it"),
    ("system", "system", None, "would see the hint"),
    ("system", lambda row: f"Rules: {row['system']}", None, "Rename it"),
])  # fmt: skip
def test_a_column_that_is_shown_by_its_name_is_no_hint_by_mistake(hinted, column, hint, context, outcome):
    rows = [row | {column: f"SECRET passage {i}, " * 3} for i, row in enumerate(tiny.ROWS)]
    recipe = hinted.replace({"data.source": rows, "teacher.hint": hint, "data.context": context})
    if outcome in ("hidden", "shown"):
        shown = kit.preview(recipe.replace({"grpo.max_prompt_tokens": 200}), rows=None).as_json()["rows"]
        assert {"SECRET" in str(row["prompt"]) for row in shown} == {outcome == "shown"}
    else:
        with pytest.raises(UsageError, match=outcome):
            kit.preview(recipe.replace({"grpo.max_prompt_tokens": 200}))


def test_a_format_reward_does_not_hide_a_failure(hinted):
    def task(completion): ...
    def form(completion): ...

    recipe, episodes = hinted.replace(rewards=[task, form]), [Episode([], scores={"task": 0.0, "form": 1.0})] * 2
    assert failures_in(Group({}, episodes), recipe) == [True, True]


def test_a_resume_notices_another_hint_and_a_sweep_goes_on(hinted, script):
    Path("rules.txt").write_text("SECRET 1")
    recipe = hinted.replace({"teacher.hint": lambda row: Path("rules.txt").read_text()})
    run = kit.train(recipe, "run", check=False)
    prepared = prepare(make_plan(recipe, None))
    assert not setting_changes(RunFolder(run.path).info(), snapshot(recipe), prepared.fingerprint)
    Path("rules.txt").write_text("SECRET 2")
    with pytest.raises(UsageError, match="hints"):
        kit.train(recipe.replace({"grpo.steps": 4}), "run", resume=True, check=False)


def test_prompts_that_trained_the_teacher_are_not_held_out(hinted, script):
    kit.train(hinted.replace({"teacher": None, "data.held_out": 0, "grpo.steps": 5}), "runs/expert", check=False)
    seen = {line["prompt"][0]["content"] for line in tiny.lines("runs/expert", "rollouts")}
    rows = kit.preview(hinted.replace({"teacher": Teacher("runs/expert"), "data.held_out": 12}), rows=None).as_json()
    held = {row["prompt"][0]["content"] for row in rows["rows"] if row["held_out"]}
    assert len(held) == 12 and len(seen) == 15 and not held & seen
    with pytest.raises(UsageError, match="Did you mean 'runs/expert'"):
        kit.check(hinted.replace(teacher=Teacher("runs/exprt")), model=False)


@pytest.mark.parametrize(("changes", "message"), [
    ({"teacher.hint": None}, "is the student itself"),
    ({"teacher.hint": "notes"}, "Did you mean 'note'"),
    ({"teacher.hint": lambda row: row["x"]}, "raised KeyError"),
    ({"teacher.hint": lambda row: None}, "is empty on all"),
    ({"teacher.hint": lambda row: "x" * 5000}, "its context is 4,096"),
    ({"teacher.hint_tokens": 3}, "No hint fits"),
    ({"data.template": "{prompt} {note}"}, "would see the hint"),
    ({"data.context": ["note"]}, "would see the hint"),
    ({"rewards": [(is_right, 0), (is_right, 0)]}, "eval.metric: is_right, is_right_2"),
    ({"teacher.model": "renumbered"}, "another tokenizer"),
    ({"teacher.model": "./missing"}, "no model folder"),
])  # fmt: skip
def test_what_is_refused_before_any_weights_load(hinted, script, changes, message):
    shutil.copytree(hinted.model.name, "renumbered")
    file = Path("renumbered/tokenizer.json")
    saved = json.loads(file.read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(saved))
    with pytest.raises(UsageError, match=message):
        kit.train(hinted.replace(changes), "run")
    assert not script.sessions and not Path("run").exists()


@pytest.mark.parametrize(("gpu", "bits", "is_parked"), [
    (GPU("large", 80), 16, False), (GPUS["4090"], 4, False), (GPUS["t4"], 4, True),
])  # fmt: skip
def test_where_the_plan_puts_a_larger_teacher(gpu, bits, is_parked):
    recipe = kit.load_recipe("qwen-teacher")
    plan, alone = (make_plan(each, gpu) for each in (recipe, recipe.replace(teacher=None)))
    assert (plan.teacher.model.bits, plan.teacher.is_parked, plan.verdict) == (bits, is_parked, "fits")
    assert (plan.budget.kv_tokens == alone.budget.kv_tokens) == is_parked
    assert plan.budget.update_peak > plan.teacher.size > 5e9 and plan.hours[1] > alone.hours[1]
