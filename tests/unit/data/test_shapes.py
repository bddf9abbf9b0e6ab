import itertools
import json
import random

import pytest

import kit
from kit import Data, WarmStart, rewards
from kit.data.examples import worked_examples
from kit.data.mapping import prompt_template
from kit.data.mapping.choices import INSTRUCTION
from kit.data.splits import Prompts
from kit.rendering.chat_format import ChatFormat
from tests.support import shapes, tiny
from tests.support.shapes import CALL, CITIES, assistant, user

LISTED = f"Capital of Peru?\n\nA. Oslo\nB. Lima\nC. Rome\n\n{INSTRUCTION}"
ASKED = {"question": "Capital of Peru?"}


def unscored(completion):
    return 0.0


@pytest.fixture
def read(recipe):
    def prompts(rows, reward=None, avoid=(), **fields):
        data = Data(rows, **{"held_out": 0} | fields)
        changes = {"data": data, "rewards": [reward or rewards.correctness()], "grpo.max_prompt_tokens": 200}
        return Prompts(recipe.replace(changes), ChatFormat(), avoid=avoid)

    return prompts


def rows_of(prompts):
    return [row for row, _ in prompts.in_source_order()]


def said(prompts):
    return [(row["prompt"][-1]["content"], row.get("answer")) for row in rows_of(prompts)]


@pytest.mark.parametrize(
    ("text", "names", "filled"),
    [
        ("{prompt} on {Topic}{empty}", ["prompt", "Topic", "empty"], "{topic}? on maps"),
        ("{choices[0]} {choices[-1]} {choices[2]}", ["choices"], "x y {choices[2]}"),
        ("{meta.level} {meta[level]} {meta['level']}", ["meta"], "3 3 3"),
        (
            r'\boxed{} \boxed{N} \frac{a}{b} x^{n} {"a": 1} {0}',
            [],
            r'\boxed{} \boxed{N} \frac{a}{b} x^{n} {"a": 1} {0}',
        ),
        ("{tpoic} {topic.upper}", ["tpoic", "topic"], "{tpoic} {topic.upper}"),
    ],
)
def test_a_template_fills_what_names_a_value_and_leaves_other_braces(text, names, filled):
    values = {"prompt": "{topic}?", "topic": "maps", "empty": None, "choices": ["x", "y"], "meta": {"level": 3}}
    assert prompt_template.names(text) == names
    assert prompt_template.fill(text, values) == filled


def as_released(name):
    reward, rows, fields = (shapes.PLAIN | shapes.RICH)[name]
    data = Data(rows, held_out=3, **fields)
    functions = [unscored if reward == "own" else getattr(rewards, reward)()]
    prompts = Prompts(kit.Recipe(model=kit.Model("m"), data=data, rewards=functions), ChatFormat())
    held = [i for i, (_, is_held) in enumerate(prompts.in_source_order()) if is_held]
    return (prompts.fingerprint, held, dict(prompts.dropped)) == shapes.RELEASED[name]


@pytest.mark.parametrize("name", shapes.RELEASED)
def test_rows_are_read_as_the_first_release_did_unless_it_misread_them(name):
    assert as_released(name) == (name in shapes.PLAIN)


@pytest.mark.parametrize(
    "row",
    [
        ASKED | {"choices": CITIES, "answer": "b"},
        ASKED | {"choices": CITIES, "answer": "(B)"},
        ASKED | {"choices": CITIES, "answer": "B. Lima"},
        ASKED | {"choices": json.dumps(CITIES), "answer": "lima"},
        ASKED | {"choices": str(CITIES), "answer": ["B"]},
        ASKED | {"choices": {"text": CITIES, "label": ["A", "B", "C"]}, "answerKey": "B"},
        ASKED | {"choices": {"text": CITIES, "label": ["1", "2", "3"]}, "answerKey": "2"},
        ASKED | {"options": {"B": "Lima", "A": "Oslo", "C": "Rome", "D": None}, "answer": "Lima", "answer_idx": "B"},
        ASKED | {"options": ["A)Oslo", "B)Lima", "C)Rome"], "correct": "B"},
        ASKED | {"A": "Oslo", "B": "Lima", "C": "Rome", "D": "", "Answer": "B"},
        ASKED | {"a": "Oslo", "b": "Lima", "c": "Rome", "answer": "B"},
        ASKED | {"opa": "Oslo", "opb": "Lima", "opc": "Rome", "cop": 1},
        ASKED | {"Option 1": "Oslo", "Option 2": "Lima", "Option 3": "Rome", "answer": 2.0},
        ASKED | {"Option A": "Oslo", "Option B": "Lima", "Option C": "Rome", "Correct Answer": "Option B"},
        {"ctx": "Capital of Peru?", "endings": CITIES, "label": "1"},
        {"prompt": LISTED, "choices": CITIES, "answer": 1},
        {
            "question": {"stem": "Capital of Peru?", "choices": [{"label": c[0], "text": c} for c in CITIES]},
            "answerKey": "L",
        },
    ],
)
def test_choices_are_shown_with_letters_and_the_gold_is_a_letter(read, row):
    (made,) = rows_of(read([row]))
    assert (made["prompt"], made["answer"]) == ([user(LISTED)], "B")
    assert made["choices"] == row.get("choices", CITIES)


@pytest.mark.parametrize(
    ("choices", "golds", "first", "is_in_doubt"),
    [
        (CITIES, [1, 2], "B", True),
        (CITIES, [1] * 50 + [0], "B", False),
        (CITIES, [1] * 50 + [3], "A", False),
        ([1, 12, 15], [1, 15], "A", False),
        (["B", "A", "O"], ["A", "O"], "B", False),
    ],
)
def test_all_golds_are_read_in_the_one_way_that_fits_them(read, choices, golds, first, is_in_doubt):
    prompts = read([{"question": f"q{i}", "choices": choices, "answer": gold} for i, gold in enumerate(golds)])
    assert said(prompts)[0][1] == first and not prompts.dropped
    assert any("0-based" in warning for warning in prompts.warnings) == is_in_doubt


def test_a_gold_that_names_no_choice_is_dropped_aloud(read):
    prompts = read([{"question": f"q{i}", "choices": CITIES, "answer": i} for i in (-1, 0, 1)])
    assert [gold for _, gold in said(prompts)] == ["A", "B"]
    assert prompts.warnings == ["1 rows were dropped: gold is none of the choices."]


def test_shortening_keeps_the_choices(read):
    ((text, _),) = said(read([{"question": "word " * 400, "choices": CITIES, "answer": "A"}], shorten=True))
    assert text.endswith(LISTED.removeprefix("Capital of Peru?"))


def test_alpaca_rows_keep_their_input_history_and_system_prompt(read):
    rows = [
        {"instruction": "Sort.", "input": "9, 2", "output": "2, 9", "system": "Hush.", "history": [["Hi.", "Ho."]]},
        {"instruction": "Greet.", "input": "<noinput>", "output": "Hi.", "system": None, "history": []},
    ]
    prompts = read(rows, rewards.rouge(), system="Ours.")
    assert [[turn["content"] for turn in row["prompt"]] for row in rows_of(prompts)] == [
        ["Hush.\n\nOurs.", "Hi.", "Ho.", "Sort.\n\n9, 2"],
        ["Ours.", "Greet."],
    ]
    assert not prompts.warnings


@pytest.mark.parametrize(
    ("columns", "fields", "gold"),
    [
        ({"reward_model": {"style": "rule", "ground_truth": "5"}}, {}, "5"),
        ({"info": {"golds": ["x", "y"]}}, {"answer": "info.golds[1]"}, "y"),
        ({"a.b": "whole", "a": {"b": "inner"}}, {"answer": "a.b"}, "whole"),
        ({"answers": {"text": ["x", "y"], "answer_start": [0, 4]}}, {}, ["x", "y"]),
        ({"answers": [{"text": "x", "answer_start": 0}]}, {}, ["x"]),
        ({"answer": {"value": "x", "aliases": ["y", "x"], "normalized_aliases": []}}, {}, ["x", "y"]),
        ({"answer": {"text": "x", "value": 1}}, {}, {"text": "x", "value": 1}),
        ({"answer": [CALL["function"]]}, {}, [CALL["function"]]),
        ({"completion": [assistant("2")]}, {}, "2"),
        ({"completion": [assistant(None, tool_calls=[CALL])]}, {}, [CALL["function"]]),
    ],
)
def test_golds_are_found_alike_in_training_and_in_scoring(read, recipe, columns, fields, gold):
    assert said(read([ASKED | columns], rewards.rouge(), **fields)) == [("Capital of Peru?", gold)]
    if "completion" not in columns:
        functions = [rewards.rouge(), lambda completion, answer: float(answer == gold)]
        changed = recipe.replace(data=Data([], **fields), rewards=functions)
        assert list(kit.score(changed, [ASKED | columns | {"completion": "c"}]).means.values())[1] == 1


def test_scoring_reads_choices_and_never_takes_the_completion_for_the_gold(recipe):
    rows = [ASKED | {"options": CITIES, "answer": i, "completion": r"\boxed{A}"} for i in (0, 1)]
    rows.append({"messages": [user("q"), assistant(r"\boxed{5}")], "completion": r"\boxed{5}"})
    scored = kit.score(recipe.replace(rewards=[rewards.correctness()]), rows)
    assert [row["rewards"]["correctness"] for row in scored.rows] == [1, 0, None]


def test_a_template_reaches_into_columns_but_not_to_the_gold(read):
    row = ASKED | {"choices": CITIES, "key": {"style": "rule", "gold": 1}}
    prompts = read([row], answer="key.gold", template=r"{prompt} {choices[0]} {key.style} \boxed{N} {chioces}")
    assert said(prompts) == [(r"Capital of Peru? Oslo rule \boxed{N} {chioces}", 1)]
    assert len(prompts.warnings) == 1 and "{chioces}" in prompts.warnings[0]
    for text in ("{prompt} {key}", "{prompt} {key[gold]}"):
        with pytest.raises(kit.KitError, match="puts the gold"):
            read([row], answer="key.gold", template=text)
    with pytest.raises(kit.KitError, match=r"key\.style, key\.gold"):
        read([row], answer="key.glod")


def test_tool_turns_are_kept_in_one_form(read, recipe):
    as_text = {"id": None, "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
    openai = [user("q"), assistant(None, tool_calls=[as_text]), {"role": "tool", "content": {"m": 4}}, assistant("4")]
    values = {"human": "q", "function_call": json.dumps(CALL["function"]), "observation": '{"m": 4}', "gpt": "4"}
    sharegpt = [{"from": role, "value": value} for role, value in values.items()]
    for chat in (openai, sharegpt):
        prompts = read([{"messages": chat}, {"messages": chat[:2]}], unscored)
        whole, called = rows_of(prompts)
        assert whole["prompt"] == [user("q"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": '{"m": 4}'}]
        assert (whole["answer"], called["answer"]) == ("4", [CALL["function"]])
        assert not prompts.warnings
    text_only = ChatFormat("{{ messages | map(attribute='content') | join }}")
    (warning,) = Prompts(recipe.replace(data=Data([{"messages": openai}])), text_only).warnings
    assert "leaves out the prompts' tool calls" in warning


def test_a_started_reply_is_taken_off_unless_it_is_to_be_continued(read):
    rows = [{"prompt": [user("q"), assistant("Well, ")], "answer": "5"}]
    assert said(read(rows)) == [("q", "5")] and "data.continue_reply" in read(rows).warnings[0]
    prompts = read(rows, continue_reply=True, template="Q: {prompt}")
    assert rows_of(prompts)[0]["prompt"] == [user("Q: q"), assistant("Well, ")] and not prompts.warnings


PROSE = "The lamp was lit at six, and Mo rang soon after it."


@pytest.mark.parametrize(
    ("columns", "word"),
    [
        ({"witness": PROSE}, "'witness'"),
        ({"image": {"bytes": b"\x89PNG"}}, "images"),
        ({"question": "[INST] Who rang? [/INST]"}, "chat template"),
        ({"context": "", "explanation": PROSE, "id": "a1", "topic": "calls", "text": "Q: Who rang at six?"}, None),
    ],
)
def test_what_the_model_would_miss_is_named(read, columns, word):
    warnings = read([{"question": "Who rang at six?", "answer": "Mo"} | columns]).warnings
    assert [word in warning for warning in warnings] == ([True] if word else [])


def test_columns_that_begin_late_are_read_or_named(read):
    rows = [{"instruction": f"q{i}", "context": "", "choices": None, "output": "1"} for i in range(30)]
    rows += [rows[0] | late for late in ({"context": "Mo rang."}, {"choices": CITIES}, {"input": "9, 2"})]
    with pytest.raises(kit.KitError, match="Nothing uses 'choices'"):
        read(rows)
    assert [text for text, _ in said(read(rows[:31] + rows[32:]))[-2:]] == ["Mo rang.\n\nq0", "q0\n\n9, 2"]


def test_a_column_that_the_template_or_a_reward_uses_is_not_missed(read):
    rows = [ASKED | {"context": PROSE, "answer": "Mo"}]
    assert not read(rows, template="{context}\n{prompt}").warnings
    for reward in (lambda completion, context: 0, lambda completions, **columns: columns["context"]):
        assert said(read(rows, reward)) == [("Capital of Peru?", "Mo")] and not read(rows, reward).warnings


@pytest.mark.parametrize(
    "make",
    [
        lambda i: {"instruction": "Sort.", "input": f"{i}, 2"},
        lambda i: {"question": "Which?", "choices": [f"x{i}", "y"]},
        lambda i: {"question": "Sum up.", "system": f"Text {i}."},
        lambda i: {
            "messages": [user("q"), assistant("", tool_calls=[{"name": f"f{i}"}]), {"role": "tool", "content": "4"}]
        },
    ],
)
def test_rows_that_differ_anywhere_in_the_prompt_are_different(read, make):
    prompts = read([make(i) for i in range(20)], unscored, held_out=4, system="Ours.")
    assert (prompts.training_size, len(prompts.held_out)) == (16, 4)
    again = read([make(i) for i in range(25)], unscored, avoid=rows_of(prompts), system="Ours.")
    assert again.training_size == 5


def test_another_system_prompt_hides_no_overlap(read):
    trained_on = rows_of(read(["a", "b"], unscored, system="Old."))
    assert said(read(["a", "c"], unscored, avoid=trained_on, system="New.")) == [("c", None)]


def test_held_out_rows_come_from_their_own_source(read):
    train = [{"q": f"q{i}", "choices": CITIES, "answer": i % 3 + 1} for i in range(10)]
    test = tiny.data_file({"question": f"Q{i}", "choices": CITIES, "answer": 1} for i in range(7, 12))
    prompts = read(train, prompt="q", limit=9, held_out=4, held_out_source=test)
    assert [row["answer"] for row in prompts.held_out] == ["A"] * 4  # 1-based, as the training rows are
    assert prompts.training_size == 7 and prompts.dropped == {"same prompt as a held-out row": 2}
    assert prompts.warnings == ["data.held_out_source has no column 'q', so its prompt is taken from 'question'."]


def test_a_held_out_source_may_have_splits_or_no_end(read):
    splits = {"train": ("x",), "test": ("y",)}
    assert said(read(["a"], unscored, held_out=9, held_out_source=splits, held_out_split="test"))[1] == ("y", None)
    endless = map(str, itertools.count())
    assert len(read(["a"], unscored, held_out=3, held_out_source=endless).held_out) == 3

    def drawn():
        while True:
            yield str(random.random())

    assert not read(drawn, unscored, held_out=3, held_out_source=drawn).dropped
    data = Data("me/train", held_out_source="me/test", held_out_split="test")
    assert data.replace(source="a.csv").held_out_split == "test"
    assert data.replace(held_out_source="a.csv").held_out_split is None


def test_a_held_out_source_is_named_when_it_is_at_fault(read):
    for source in ("./missing.jsonl", [{"question": "q", "answer": ""}]):
        with pytest.raises(kit.KitError, match=r"^data\.held_out_source"):
            read([ASKED | {"answer": "x"}], held_out=None, held_out_source=source)


def test_a_warm_start_reads_no_held_out_source_and_starts_its_replies_afresh(recipe):
    rows = [{"prompt": [user(q), assistant("So")], "solution": "1"} for q in "ab"]
    data = Data(rows, held_out_source="./missing.jsonl", continue_reply=True)
    examples = worked_examples(recipe.replace(data=data, warm_start=WarmStart()), ChatFormat(), rows[:1])
    assert [row["prompt"] for row in rows_of(examples)] == [[user("b")]]


def test_a_late_gold_is_named(read):
    rows = [{"question": f"q{i}"} | ({"answer": "3"} if i > 25 else {}) for i in range(30)]
    assert "gold column begins" in " ".join(read(rows, unscored).warnings)
