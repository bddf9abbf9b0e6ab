"""What a warm start teaches, for each kind of gold."""

import json
import re

import pytest

import kit
from kit import rewards
from kit.commands.preflight import chat_format
from kit.data.conversations import REPLY
from kit.data.lessons import NoLesson, lesson_for
from kit.data.splits import Prompts


def replies(recipe, columns, reward, limit=200, **data):
    rows = [{"prompt": f"Question {i}"} | (columns(i) if callable(columns) else columns) for i in range(8)]
    changes = {"data": kit.Data(rows, held_out=0, answer="answer" in rows[0] and "answer", **data), "rewards": reward}
    recipe = recipe.replace(changes | {"grpo.max_new_tokens": limit, "grpo.max_prompt_tokens": 300})
    chat = chat_format(recipe, recipe.model.name)
    rows = Prompts(recipe, chat).first(8)
    return [each and each.example[REPLY] for each in lesson_for(recipe, chat, rows).earning(rows)]


def laid_out(working, answer):
    return f"<reasoning>\n{working}\n</reasoning>\n<answer>\n{answer}\n</answer>"


@pytest.mark.parametrize(
    ("columns", "reward", "data", "reply"),
    [
        ({"answer": "top_up"}, rewards.exact_match(), {}, "top_up"),
        ({"answer": ["Paris", "City of Light"]}, rewards.exact_match(), {}, "Paris"),
        ({"answer": 1, "choices": ["red", "blue"]}, rewards.choice(), {"gold_is": "index"}, "B"),
        ({"answer": {"city": "Köln"}}, rewards.json_fields(), {}, '{"city": "Köln"}'),
        ({"answer": 0}, rewards.correctness(bare=True), {}, "0"),
        ({"answer": 12}, rewards.correctness(), {}, "The answer is \\boxed{12}."),
        ({"answer": 12}, rewards.correctness(), {"system": "End with #### and the number."}, "#### 12"),
        ({"answer": 12}, rewards.bundles.correctness(), {}, laid_out("The answer is 12.", 12)),
        ({"answer": "3*4=<<3*4=12>>12\n#### 12"}, rewards.bundles.correctness(), {}, laid_out("3*4=12", 12)),
        ({"answer": 12, "solution": "So \\boxed{12}."}, rewards.correctness(), {}, "So \\boxed{12}."),
        ({"answer": 12, "solution": "3 by 4."}, rewards.correctness(), {}, "3 by 4.\nThe answer is \\boxed{12}."),
        ({"answer": "up", "solution": "It rose."}, lambda completion, answer: completion == answer, {}, "up"),
        ({"answer": [1, 2]}, lambda completion, answer: completion == json.dumps(answer), {}, "[1, 2]"),
        ({"best": "UP"}, lambda completion: completion.isupper(), {"good_reply": "best"}, "UP"),
    ],
)
def test_the_reply_that_is_taught(recipe, columns, reward, data, reply):
    assert replies(recipe, columns, reward, **data) == [reply] * 8


def test_a_row_whose_reply_does_not_earn_the_reward_is_not_taught(recipe):
    columns = lambda i: {"answer": 12, "solution": f"So \\boxed{{{13 if i == 3 else 12}}}."}  # noqa: E731
    taught = replies(recipe, columns, rewards.correctness())
    assert taught == [None if i == 3 else "So \\boxed{12}." for i in range(8)]


def test_credit_that_a_wrong_answer_gets_too_is_not_the_reward(recipe):
    with pytest.raises(NoLesson, match=r"the golds do not earn the reward.*'up'.*data\.good_reply"):
        replies(recipe, {"answer": "up"}, lambda completion, answer: 0.1 * bool(completion) + (completion == "UP"))


@pytest.mark.parametrize(
    ("columns", "reward", "data"),
    [
        (lambda i: {"answer": "up" * (9 + i)}, rewards.exact_match(), {}),
        ({"answer": 12}, rewards.correctness(), {}),
        ({"answer": 12}, rewards.bundles.correctness(), {}),
        ({"best": "UP" * 20}, lambda completion: completion.isupper(), {"good_reply": "best"}),
    ],
)
def test_replies_that_do_not_fit_name_a_limit_that_holds_them(recipe, columns, reward, data):
    with pytest.raises(NoLesson, match=r"set grpo\.max_new_tokens=\d+$") as raised:
        replies(recipe, columns, reward, limit=3, **data)
    assert all(replies(recipe, columns, reward, limit=int(re.findall(r"\d+", str(raised.value))[-1]), **data))
