"""Reward functions. Each call makes a function with TRL's signature, so they work in any GRPOTrainer.

`code_in`, `thinking_in` and `sql_schema` are for writing your own rewards and prompts.
"""

from kit.recipe import Bundle, Layout
from kit.rendering.tags import thinking_in
from kit.rewards import bundles
from kit.rewards.builtin.accuracy import correctness, cosine, integer
from kit.rewards.builtin.code import code_in, python_tests
from kit.rewards.builtin.formats import aha, soft_format, strict_format, tag_count
from kit.rewards.builtin.gating import gate
from kit.rewards.builtin.judging import judge, reward_model
from kit.rewards.builtin.matching import choice, exact_match, label
from kit.rewards.builtin.puzzles import countdown
from kit.rewards.builtin.queries import sql, sql_schema
from kit.rewards.builtin.structured import json_fields, json_schema
from kit.rewards.builtin.text_metrics import length_similarity, overlong, repetition, rouge
from kit.rewards.builtin.tool_calls import tool_call
from kit.rewards.declared import reward

__all__ = [
    "Bundle",
    "Layout",
    "aha",
    "bundles",
    "choice",
    "code_in",
    "correctness",
    "cosine",
    "countdown",
    "exact_match",
    "gate",
    "integer",
    "json_fields",
    "json_schema",
    "judge",
    "label",
    "length_similarity",
    "overlong",
    "python_tests",
    "repetition",
    "reward",
    "reward_model",
    "rouge",
    "soft_format",
    "sql",
    "sql_schema",
    "strict_format",
    "tag_count",
    "thinking_in",
    "tool_call",
]
