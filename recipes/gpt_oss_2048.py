"""Teach gpt-oss-20b to write a strategy for the game 2048. The strategy plays in the sandbox."""

import inspect
import random

from kit import GRPO, Data, Lora, Model, Recipe, Sandbox, rewards

PROMPT = """Write a Python function strategy(board, moves) that plays 2048 for the highest score.
board is 4 rows of 4 numbers, with 0 for an empty cell. moves lists those of "left", "right", "up" and "down" \
that would change the board. Return one of them, within a millisecond. Reply with one ```python block."""
SEEDS = (0, 1, 2)  # the same games for every strategy, so that luck does not rank a group
sandbox = Sandbox(timeout=10)


def slide(board, move):
    """The board after a move, and the points for the tiles that it joined."""
    is_vertical, step = move in ("up", "down"), -1 if move in ("right", "down") else 1
    lines, points = [], 0
    for line in zip(*board, strict=True) if is_vertical else board:
        tiles, joined = [tile for tile in line[::step] if tile], []
        while tiles:
            tile = tiles.pop(0)
            if tiles[:1] == [tile]:
                tile += tiles.pop(0)
                points += tile
            joined.append(tile)
        lines.append([*joined, 0, 0, 0, 0][:4][::step])
    return [list(row) for row in zip(*lines, strict=True)] if is_vertical else lines, points


def play(strategy, seed):
    """The points and the moves of one game. It ends at a move that is not allowed, or after 2,000."""
    pick, board, points, made = random.Random(seed), [[0] * 4 for _ in range(4)], 0, []
    while len(made) < 2000:
        for _ in range(1 if made else 2):
            row, column = pick.choice([(r, c) for r in range(4) for c in range(4) if not board[r][c]])
            board[row][column] = 2 if pick.random() < 0.9 else 4
        moves = [move for move in ("left", "right", "up", "down") if slide(board, move)[0] != board]
        if not moves or (move := strategy([row[:] for row in board], moves[:])) not in moves:
            break
        board, gained = slide(board, move)
        points += gained
        made.append(move)
    return points, made


def moves_of(code, seed):
    """Runs only in the sandbox."""
    names = {"__name__": "strategy"}
    exec(code, names)
    return play(names["strategy"], seed)[1]


GAME = "\n".join(["import random", *map(inspect.getsource, (slide, play, moves_of))])


def replayed(moves, seed):
    """The points are counted outside the sandbox, where the model's code cannot reach them."""
    left = iter(moves if isinstance(moves, list) else [])
    return play(lambda *_: next(left, None), seed)[0]


def game_score(completion):
    """The mean score, in thousands. Reaching the 2048 tile takes about 20."""
    code = rewards.code_in(completion, "strategy")
    if "def strategy" not in code:
        return 0.0
    points = [replayed(sandbox.call(GAME, "moves_of", code, seed).value, seed) for seed in SEEDS]
    return sum(points) / len(points) / 1000


recipe = Recipe(
    model=Model("openai/gpt-oss-20b", bits=4, lora=Lora(rank=4, alpha=8)),
    data=Data(
        [{"prompt": PROMPT}],
        answer=False,
        held_out=0,
        good_reply=lambda row: "```python\ndef strategy(board, moves):\n    return moves[0]\n```",
    ),
    rewards=[game_score],
    grpo=GRPO(
        steps=600,
        group_size=4,
        prompts_per_step=1,
        max_prompt_tokens=224,
        max_new_tokens=544,
        chat_template_kwargs={"reasoning_effort": "low"},
    ),
)
