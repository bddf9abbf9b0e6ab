"""The remedy that `kit check`, `kit eval` and a run's warnings name, from what the samples showed."""

import re

import pytest

import kit
from kit import rewards
from kit.recipe.loading import parse_settings
from kit.runs.folder import RunFolder
from tests import scripted

ROWS = [{"prompt": f"message {i}", "answer": "yes"} for i in range(12)]
GOLDLESS = {"data.answer": False, "rewards": [lambda completion: 0]}
WRONG, SAME, RIGHT = (lambda i, member: "no" + "o" * member), (lambda i, member: "no"), (lambda i, member: "yes")
ENDLESS, MIXED = (lambda i, member: f"{member} no" * 9), (lambda i, member: "yes" if i % 2 else f"no {member}")
MAJORITY = lambda i, member: "yes" if i % 2 else "no"  # noqa: E731
UNTEACHABLE = GOLDLESS | {"rewards": [lambda completion: float(completion == "yes")]}


@pytest.fixture
def replying(recipe, monkeypatch):
    def recipe_for(reply, changes):
        def write(chat, request, member):
            return chat.encode_reply(reply(int(re.search(r"message (\d+)", chat.decode(request.token_ids))[1]), member))

        scripted.install(monkeypatch, write)
        return recipe.replace(data=kit.Data(ROWS, held_out=4), rewards=[rewards.exact_match()]).replace(changes)

    return recipe_for


@pytest.mark.parametrize(("reply", "changes", "named"), [
    (WRONG, {}, ['warm_start="auto"']),
    (WRONG, {"rewards": [rewards.exact_match(), lambda completion: len(completion) / 100]}, ['warm_start="auto"']),
    (WRONG, GOLDLESS, ["data.example", "data.good_reply"]),
    (WRONG, {"warm_start": "auto"}, []),
    (RIGHT, {"warm_start": "auto"}, ["data.source"]),
    (ENDLESS, GOLDLESS, ["grpo.max_new_tokens"]),
    (SAME, GOLDLESS | {"grpo.temperature": 0.3, "grpo.top_k": 1}, ["grpo.temperature=1", "grpo.top_k=0"]),
    (MIXED, UNTEACHABLE | {"grpo.resample_tied": 1}, ['grpo.select="learnable"', "grpo.resample_tied=0"]),
    (MIXED, UNTEACHABLE | {"grpo.select": "learnable"}, ["grpo.screen_size=4"]),
    (MAJORITY, {}, ['warm_start="auto"']),
    (MAJORITY, {"warm_start": "auto"}, []),
    (MAJORITY, {"grpo.temperature": 0.3}, ['warm_start="auto"', "grpo.temperature=1"]),
    (SAME, {"data.source": [row | {"answer": "y" * 20} for row in ROWS]},
     ["grpo.max_new_tokens", "grpo.max_new_tokens=32"]),
])  # fmt: skip
def test_the_check_names_the_fields_to_set_and_the_recipe_takes_them(replying, reply, changes, named):
    recipe = replying(reply, changes)
    (finding,) = [each for each in kit.check(recipe).findings if "to learn from" in each.message]
    assert re.findall(r'(?:\b(?:grpo|data)\.\w+|warm_start)(?:=[\w"]+)?', finding.message) == named
    assert (finding.level == "warning") == (not named or ("rewards" in changes and changes.get("data.answer", True)))
    recipe.replace(parse_settings(setting.replace('"', "") for setting in named if "=" in setting))


def test_a_runs_warnings_name_the_remedy(replying):
    run = kit.train(replying(WRONG, {"grpo.steps": 10}), "run", check=False)
    warnings = {event["topic"]: event["message"] for event in RunFolder(run.path).events("warning")}
    assert 'warm_start="auto"' in warnings["tied"]
    with pytest.raises(kit.KitError, match=r'No prompt is left.*warm_start="auto"'):
        kit.train(replying(WRONG, {"grpo.select": "learnable"}), "screened", check=False)
