"""The game and the reward of recipes/gpt_oss_2048.py."""

import pytest

import kit
from tests.support import tiny

FIRST = "def strategy(board, moves):\n    return moves[0]"
HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}"


@pytest.fixture(scope="module")
def score():
    return kit.load_recipe("gpt-oss-2048").rewards.functions[0]


def block(code):
    return f"```python\n{code}\n```"


@pytest.mark.parametrize(("line", "after", "points"), [
    ([2, 2, 2, 2], [4, 4, 0, 0], 8), ([2, 0, 2, 4], [4, 4, 0, 0], 4), ([4, 4, 4, 0], [8, 4, 0, 0], 8),
    ([2, 4, 8, 16], [2, 4, 8, 16], 0),
])  # fmt: skip
def test_a_tile_joins_once_in_each_direction(score, line, after, points):
    slide = score.__globals__["slide"]
    for move, step in (("left", 1), ("right", -1)):
        assert slide([line[::step]] * 4, move) == ([after[::step]] * 4, 4 * points)
    for move, step in (("up", 1), ("down", -1)):
        assert slide([[tile] * 4 for tile in line[::step]], move) == (
            [[tile] * 4 for tile in after[::step]],
            4 * points,
        )


def test_the_score_is_that_of_the_strategy_in_the_final_channel(score):
    expected = sum(score.__globals__["play"](lambda board, moves: moves[0], seed)[0] for seed in range(3)) / 3000
    assert score(HARMONY.format("Keep to one side.", block(FIRST))) == expected > 0.3
    assert score(block("def strategy(board, moves):\n    return 'left'")) < 0.05
    assert score(HARMONY.format(block(FIRST), "I cannot.")) == 0


@pytest.mark.parametrize("body", [
    "raise ValueError", "return [1]", "return moves[0", "board[0][:2] = 1024, 1024",
    "import sys; sys._getframe(1).f_locals['made'].append(10**6)",
])  # fmt: skip
def test_a_broken_or_meddling_strategy_scores_nothing(score, body):
    assert score(block(f"def strategy(board, moves):\n    {body}")) == 0


def test_the_one_prompt_feeds_every_step(monkeypatch, model):
    from tests import scripted

    scripted.install(monkeypatch)
    changes = {"model.name": model, "model.bits": 16, "grpo.steps": 3, "grpo.max_prompt_tokens": 400}
    run = kit.train(kit.load_recipe("gpt-oss-2048", changes), "run")
    assert [line["step"] for line in tiny.lines(run, "rollouts")] == [1] * 4 + [2] * 4 + [3] * 4
