"""`model.chat_template`, and what the check says of a template."""

from pathlib import Path

import pytest

import kit
from kit import rewards
from kit.checks.template_check import template_findings
from kit.commands.loaded_model import load_base_of
from kit.commands.run import recorded_recipe
from kit.data.splits import Prompts
from kit.recipe.frozen import Typed
from kit.rendering.chat_format import ChatFormat
from kit.runs.folder import RunFolder
from tests import scripted
from tests.support import tiny
from tests.unit.rendering.test_chat_format import HARMONY, QUESTION, TOOL_TURNS, chat, shipped, with_markers

OWN = "{% for m in messages %}\n{{ m.role }}: {{ m.content }}<|spare|>{% endfor %}\nassistant: "


@pytest.mark.parametrize("given_as", [OWN, Path("own.jinja"), Typed("own.jinja")], ids=["text", "Path", "--set"])
def test_the_recipes_template_is_used_and_outlives_its_file(recipe, monkeypatch, no_charts, given_as):
    Path("own.jinja").write_text(OWN, encoding="utf-8-sig", newline="\r\n")
    script = scripted.install(monkeypatch)
    run = kit.train(recipe.replace({"model.chat_template": given_as, "grpo.steps": 1}), "run", check=False)
    Path("own.jinja").unlink()
    folder = RunFolder.open(run)
    later = load_base_of(folder, recorded_recipe(folder, False)).policy.chat
    assert later.template == folder.info().chat_template == OWN and later.stop_ids == [4, 2]
    assert later.decode_continuation(script.requests[0][0].token_ids).endswith(" + 1<|spare|>assistant: ")


@pytest.mark.parametrize("name", [None, "nobody/unreachable"])
@pytest.mark.parametrize(("template", "words"), [
    ("\n{% for m in messages %}", "does not compile: line 2"),
    ("{{ messages | shout }}", "does not compile.*shout"),
    ("{{ messages[0].content + 1 }}", "cannot render.*TypeError"),
    ("{{ raise_exception('Never.') }}", "cannot render.*Never"),
    ("missing.jinja", "cannot be read as a file"),
    ("chatml" * 100, "holds no Jinja"),
    ("wide.jinja", "Save it as UTF-8"),
    ("{{ 1 }}" * 100_000, "over the limit"),
], ids=range(8))  # fmt: skip
def test_a_bad_template_is_an_error_and_never_a_reason_to_guess(recipe, name, template, words):
    Path("wide.jinja").write_text(OWN, encoding="utf-16")
    with pytest.raises(kit.KitError, match=f"model.chat_template.*{words}"):
        kit.check(
            recipe.replace({"model.chat_template": template, "model.name": name or recipe.model.name}), model=False
        )


def starts_with_reasoning(completion):
    return float(completion.startswith("<reasoning>"))


R1, PLAIN = {"rewards": rewards.bundles.r1()}, {"rewards": rewards.bundles.correctness()}
NO_THINKING = {"grpo.chat_template_kwargs": {"enable_thinking": False}}
EXAMPLE = {"data.example": ("1 + 2", "<think>\nOne and two.\n</think>\n<answer>\n3\n</answer>")}
OWN_REWARD = {"rewards": [starts_with_reasoning], "data.system": rewards.bundles.format().layout.system_prompt}
ESCAPING = tiny.CHATML.replace("m['content']", "(m['content'] | upper | tojson)")


def warm(working):
    rows = [row | {"working": working} for row in tiny.ROWS]
    return {"warm_start": kit.WarmStart(data=kit.Data(rows), working="working")}


@pytest.mark.parametrize(("template", "changes", "words"), [
    ("{{ messages | length }}", {}, "error: The chat template drops the question"),
    ("qwen3", R1 | EXAMPLE, "drops 'One and two.' from data.example"),
    ("deepseek_r1_distill", R1 | EXAMPLE, "drops 'One and two.' from data.example"),
    ("qwen3", R1 | NO_THINKING, "closes <think> before the model writes"),
    ("glm4moe", R1 | NO_THINKING, "set enable_thinking=True"),
    ("deepseek_r1_distill", PLAIN, "strict_format gives nothing to an ideal reply that follows '<think>"),
    ("deepseek_r1_distill", OWN_REWARD, "starts_with_reasoning gives nothing"),
    ("qwen3", PLAIN, "set enable_thinking=False"),
    ("gptoss", R1, "follows '<|channel|>final<|message|>'"),
    ("deepseek_r1_distill", warm("Add one."), "never to close it"),
    ("qwen3", NO_THINKING | warm("<think>Add one.</think>2"), "a second block"),
    ("qwen2_5", R1 | {"grpo.stop": ["</think>"]}, "ends a reply before </answer>"),
    (OWN.replace("<|spare|>", "### End"), {}, "Add it to grpo.stop"),
    (tiny.CHATML.replace("m['content']", "m['content'].replace('/think', '')"), R1, "'</think>' from the system"),
    ("qwen3", R1, None),
    ("qwen3", PLAIN | NO_THINKING, None),
    ("qwen2_5", R1 | EXAMPLE | {"grpo.stop": ["</answer>"]}, None),
    ("deepseek_r1_distill", R1 | warm("Add one."), None),
    ("deepseek_r1_distill", {"rewards": [rewards.correctness(), rewards.soft_format()]}, None),
    (ESCAPING, R1 | EXAMPLE, None),
], ids=lambda value: value[:20] if isinstance(value, str) else "")  # fmt: skip
def test_the_check_says_what_a_template_loses_or_rules_out(recipe, tmp_path, template, changes, words):
    template = template if "{" in template else shipped(template)
    markers = [*HARMONY, "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"]
    with_markers(tmp_path, template, markers)
    recipe = recipe.replace({"grpo.max_prompt_tokens": 900, "grpo.max_new_tokens": 200} | changes)
    rendering = ChatFormat.load(str(tmp_path / "model"), None, recipe.grpo.passed_through.get("chat_template_kwargs"))
    found = [str(finding) for finding in template_findings(recipe, Prompts(recipe, rendering).first(2), rendering)]
    assert len(found) == bool(words) and all(words in finding for finding in found), found


def test_a_template_with_no_place_for_tool_calls_is_told(recipe, tmp_path):
    rows = [{"prompt": [QUESTION, *TOOL_TURNS, QUESTION]}]
    (finding,) = template_findings(recipe, rows, chat(tmp_path, tiny.CHATML))
    assert "drops a tool call" in finding.message


def test_a_lost_question_stops_training(recipe):
    with pytest.raises(kit.KitError, match="drops the question"):
        kit.train(recipe.replace({"model.chat_template": "{{ messages[0].role }}"}), "run")
