"""The values that a user's function holds reach no file and no message."""

import functools
import json
import re
from pathlib import Path

import pytest

import kit
from kit.runs.migrate import _drop_values
from kit.runs.snapshot import snapshot
from kit.support.text import is_key, quoted, redact, secret_values
from tests import scripted

pytestmark = pytest.mark.usefixtures("no_charts")


def graded(completion, held):
    return len(completion)


def lookup(word: str, held: str = "") -> str:
    """Look a word up."""
    return word


class Game:
    def __init__(self, held=None):
        self.held = held

    def reset(self, **row):
        return "Go."

    def __call__(self, completion):
        return 0


def holding(key):
    return [str(file) for file in Path().rglob("*") if file.is_file() and key.encode() in file.read_bytes()]


@pytest.mark.parametrize("held", ["open sesame", 73_519_204])
def test_no_held_value_is_recorded(recipe, held):
    bound = functools.partial(graded, held=held)
    rewards = [bound, kit.rewards.reward(bound), kit.rewards.gate(bound, when=bound), Game(held), Game(held).__call__]
    changes = {
        "rewards": [*rewards, lambda completion: completion == held],
        "tools": [functools.partial(lookup, held=held)],
        "environment": functools.partial(Game, held=held),
        "data.map": functools.partial(graded, held=held),
    }
    assert str(held) not in json.dumps(snapshot(recipe.replace(changes)).as_json())


def test_a_key_that_an_exception_quotes_is_blanked(recipe, monkeypatch, capsys):
    def asks(completion, api_key):
        if len(completion) % 4 == 0:
            raise PermissionError(f"{api_key} is not valid")
        return len(completion)

    scripted.install(monkeypatch)
    kit.train(recipe.replace(rewards=[functools.partial(asks, api_key="made-up-key")]), "run", check=False)
    assert holding("[redacted] is not valid") and not holding("made-up-key")
    assert "made-up-key" not in str(capsys.readouterr())


def test_a_key_that_an_environment_makes_for_itself_is_blanked(recipe, monkeypatch, capsys):
    class Remote:
        def __init__(self):
            self.api_key = "".join(reversed("yek-emag-a"))

        def reset(self, **row):
            return "Go."

        def step(self, text):
            if len(text) % 4 == 0:
                raise PermissionError(f"{self.api_key} is not valid")

    scripted.install(monkeypatch)
    kit.train(recipe.replace({"environment": Remote, "grpo.max_prompt_tokens": 200}), "run", check=False)
    assert holding("[redacted] is not valid") and not holding("a-game-key")
    assert "a-game-key" not in str(capsys.readouterr())


def refused(*row, api_key):
    raise PermissionError(f"{'.' * 280} {api_key} is not valid")  # astride the place where a message is cut


def refused_rows(headers):
    raise PermissionError(headers["Authorization"].split()[1])
    yield


@pytest.mark.parametrize("changes", [
    {"data.map": functools.partial(refused, api_key="sesame-and-a-long-tail-after-it")},
    {"data.good_reply": functools.partial(refused, api_key="sesame-and-a-long-tail-after-it")},
    {"data.source": functools.partial(refused_rows, {"Authorization": "Bearer sesame-seeds"})},
    {"environment": functools.partial(refused, api_key="sesame-and-a-long-tail-after-it")},
])  # fmt: skip
def test_a_key_is_blanked_in_errors_from_before_a_run(recipe, monkeypatch, changes):
    scripted.install(monkeypatch)
    secret_values.clear()
    with pytest.raises(kit.KitError, match=r"\[redacted\]") as raised:
        kit.train(recipe.replace(changes), "run")
    assert "sesame" not in str(raised.value)


def test_a_literal_key_is_blanked_in_source_that_nothing_reaches():
    source = 'API_KEY: str = "{0}1"\nClient(password=\'{0}2\')\nH = {{"Authorization": "Bearer {0}3"}}\n'
    assert redact(source.format("unreached")) == re.sub(r"unreached\d", "[redacted]", source.format("unreached"))
    settings = (
        f'SORT_KEY = "question"\nEOS_TOKEN = "<|im_end|>"\nREVISION = "{"a1" * 20}"\nAPI_KEY = environ["MY_JUDGE"]'
    )
    assert redact(settings) == settings


def test_an_error_quotes_a_partial_without_its_arguments():
    shown = quoted([(1.0, functools.partial(graded, held="sesame"))], 200)
    assert "graded" in shown and "sesame" not in shown


def test_settings_are_not_taken_for_keys():
    assert is_key("token", "a1b2c3d4e5f6") and is_key("Authorization", "Bearer abc") and is_key("x", "gsk_" + "a1" * 20)
    settings = {"EOS_TOKEN": "<|endoftext|>", "key": "final_answer", "model": "org/Model2.5-1.5B-Instruct", "a": " "}
    assert not any(is_key(name, value) for name, value in settings.items())
    assert redact("http://host/v1?key=abcd1234efgh&n=1") == "http://host/v1?key=[redacted]&n=1"


def test_an_older_runs_values_are_dropped_wherever_they_stand():
    plain = "graded (source abcd1234)"
    old = f"""{plain} with {{'held': 'it\\'s "}}" secret', 'n': 1}}"""
    judge = "judge(model='m', rubric='Compare with {answer}, or reward=1.')"

    def recipe(own, **values):
        definitions = [own, f"g(reward={f'r(function={own!r}, on_failure=None)'!r}, when={judge!r}, above=0.0)"]
        rewards = {str(i): {"definition": text, **values} for i, text in enumerate(definitions)}
        environment = {"graded": ", ".join(dict.fromkeys([own, plain]))}
        return {"rewards": rewards, "tools": {"t": own}, "environment": environment, "data": {"map": own}}

    _drop_values(found := recipe(old, values={"pin": 4321}))
    assert all(len(entry.pop("bound_checksum")) == 2 for entry in found["rewards"].values())
    assert found == recipe(plain)


def test_an_older_run_shows_no_values_and_resumes_without_them(recipe, monkeypatch, cli):
    scripted.install(monkeypatch)
    recipe = recipe.replace(rewards=[functools.partial(graded, held="open sesame")])
    for out in ("other", "run"):
        run = kit.train(recipe, out, check=False)
    info = json.loads(Path("run/run.json").read_text())
    entry = info["recipe"]["rewards"]["graded"]
    del entry["checksum"]
    entry |= {"definition": entry["definition"] + " with {'held': 'open sesame'}", "values": {"pin": 73_519_204}}
    Path("run/run.json").write_text(json.dumps(info))
    shown = run.report().read_text() + cli("compare", "run", "other", "--json").out + cli("runs", ".", "--json").out
    assert "graded (source" in shown and "sesame" not in shown and "73519204" not in shown
    assert len(kit.train(recipe.replace({"grpo.steps": 5}), "run", resume=True, check=False).metrics) == 5
    assert not holding("sesame")
