"""Reward functions. Each call makes a function with TRL's signature, so they work in any GRPOTrainer.

`code_in`, `thinking_in` and `sql_schema` are for writing your own rewards and prompts.
"""

from kit.recipe import Bundle, Layout
from kit.rewards import bundles
from kit.rewards.accuracy import correctness, cosine, integer
from kit.rewards.code import code_in, python_tests
from kit.rewards.declared import reward
from kit.rewards.formats import aha, soft_format, strict_format, tag_count
from kit.rewards.gating import gate
from kit.rewards.judging import judge, reward_model
from kit.rewards.matching import choice, exact_match
from kit.rewards.puzzles import countdown
from kit.rewards.queries import sql, sql_schema
from kit.rewards.structured import json_fields, json_schema, tool_call
from kit.rewards.tags import thinking_in
from kit.rewards.wording import length_similarity, overlong, repetition, rouge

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
