"""Teach Qwen2.5-Coder-1.5B to write a Sudoku solver. It runs in the sandbox, on puzzles that the prompt hides."""

import random

from kit import GRPO, Data, Eval, Lora, Model, Recipe, Sandbox, rewards

PROMPT = """Write a Python function solve(grid) that returns a Sudoku's completed grid, within a second.
A grid is 9 lists of 9 digits, with 0 for an empty cell, like this one:
{grid}
Reply with one ```python block."""
SOLVER = """def solve(grid):
    empty = [(r, c) for r in range(9) for c in range(9) if not grid[r][c]]
    for r, c in empty[:1]:
        box = {grid[r // 3 * 3 + i // 3][c // 3 * 3 + i % 3] for i in range(9)}
        for grid[r][c] in set(range(1, 10)) - box - set(grid[r]) - {row[c] for row in grid}:
            if solve(grid):
                return grid
        grid[r][c] = 0
    return None if empty else grid"""
CELLS = [(r, c) for r in range(9) for c in range(9)]
BLANKS = (10, 25, 40)  # a solver that cannot search still gets the first
sandbox = Sandbox(timeout=2)


def puzzle(pick, blanks):
    """One finished grid, with its bands, lines and digits shuffled, and some cells emptied."""
    rows, columns = ([3 * a + b for a in pick.sample(range(3), 3) for b in pick.sample(range(3), 3)] for _ in "rc")
    digits = pick.sample(range(1, 10), 9)
    grid = [[digits[(3 * r + r // 3 + c) % 9] for c in columns] for r in rows]
    for r, c in pick.sample(CELLS, blanks):
        grid[r][c] = 0
    return grid


def progress(given, found):
    """The share of the empty cells that got a digit which no other cell of their row, column or box has."""
    is_a_grid = isinstance(found, list) and [isinstance(row, list) and len(row) for row in found] == [9] * 9
    if not is_a_grid or any(given[r][c] not in (0, found[r][c]) for r, c in CELLS):
        return 0.0

    def fits(r, c):
        near = [found[i][j] for i, j in CELLS if i == r or j == c or (i // 3, j // 3) == (r // 3, c // 3)]
        return found[r][c] in range(1, 10) and near.count(found[r][c]) == 1

    empty = [(r, c) for r, c in CELLS if not given[r][c]]
    return sum(fits(r, c) for r, c in empty) / len(empty)


def sudoku(completion, seed):
    pick, code = random.Random(f"hidden {seed}"), rewards.code_in(completion, "solve")
    puzzles = [puzzle(pick, blanks) for blanks in BLANKS]
    shares = [progress(grid, sandbox.call(code, "solve", grid).value) for grid in puzzles]
    return {"solved": shares.count(1) / len(shares), "cells": sum(shares) / len(shares)}


recipe = Recipe(
    model=Model("Qwen/Qwen2.5-Coder-1.5B-Instruct", bits=16, lora=Lora(rank=16, alpha=32)),
    data=Data(
        [{"prompt": PROMPT.format(grid=puzzle(random.Random(seed), 30)), "seed": seed} for seed in range(500)],
        held_out=64,
        good_reply=lambda row: f"```python\n{SOLVER}\n```",
    ),
    rewards=[sudoku],
    grpo=GRPO(steps=200, group_size=8, max_prompt_tokens=448, max_new_tokens=640),
    eval=Eval(metric="sudoku/solved"),
)
