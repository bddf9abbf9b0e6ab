"""The settings that are measured from the rows, in the model's tokens: the labels to show, the limits, the steps."""

import math
from collections.abc import Sequence
from typing import Any

from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.data.splits import Prompts
from kit.recipe import Recipe
from kit.recipe.loading import literal
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat
from kit.scaffold.answer_tasks import IMAGE_SIDE
from kit.scaffold.draft import Code, Draft

_MOST_LABELS_SHOWN, _MOST_LABEL_TOKENS = 30, 256
_MOST_TOKENS = 8192
_IMAGE_TOKENS = (IMAGE_SIDE // 32) ** 2  # Qwen3-VL's, for a square picture
_TEMPLATE_ROOM = 32  # so that another model's chat template fits too
_REASONING_TOKENS, _THINKING_TOKENS = 512, 2048
_SHORT_REPLY = 128
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 3, 50, 250


def show_labels(draft: Draft, chat: ChatFormat, has_system: bool) -> None:
    """List a few short labels in the system prompt, which every row shares. The warm start teaches any others."""
    labels = draft.labels
    if not labels or has_system:
        return
    has_commas = any("," in label for label in labels)
    listing = "".join(f"\n{label}" for label in labels) if has_commas else f" {', '.join(labels)}."
    if len(labels) > _MOST_LABELS_SHOWN or chat.count([listing])[0] > _MOST_LABEL_TOKENS:
        draft.notes.append(f"The {len(labels):,} labels are too much for each prompt, so the warm start teaches them.")
    elif draft.reasons:
        shown = literal(f"\nThe answer is one of:{listing}")
        draft.data["system"] = Code(f"rewards.Layout().system_prompt + {shown}")
    else:
        draft.data["system"] = f"{draft.data['system'].removesuffix('.')}, one of:{listing}"
    if not any(letter.isalpha() for label in labels for letter in label):
        draft.notes.append("The labels do not say what they stand for. Say it in data.system, to learn sooner.")


def fitted(draft: Draft, recipe: Recipe, chat: ChatFormat, count: int | None) -> dict[str, Any]:
    """GRPO's settings. `recipe` reads a sample of the source's `count` rows."""
    roomy = recipe.replace({"grpo.max_prompt_tokens": _MOST_TOKENS, "data.held_out": 0, "data.held_out_split": None})
    rows = [row for row, _ in Prompts(roomy, chat).in_source_order()]
    tool_format = ToolFormat(chat)
    prompt = _longest([tool_format.length(row["prompt"], row.get(TOOL_SCHEMAS)) for row in rows])
    reply = _longest(chat.count([draft.reply(row) for row in rows]))
    reply = max([reply, *chat.count(draft.labels)])
    if not chat.backend:  # estimates, which are low for digits and leave images out
        prompt, reply = prompt + prompt // 2 + _IMAGE_TOKENS * bool(recipe.data.image), 2 * reply

    least, options = max(draft.least_new_tokens, _REASONING_TOKENS * draft.reasons), {}
    if "enable_thinking" in chat.template:
        options = {"chat_template_kwargs": {"enable_thinking": False}}
    elif chat.opening_of(rows[0]["prompt"]):
        least = _THINKING_TOKENS
        draft.notes.append(f"{draft.model} thinks before every reply, which is slow. An instruct model would not.")
    max_new_tokens = _rounded_up(max(1.5 * reply + 4, least))

    prompts_per_step = 16 if max_new_tokens <= _SHORT_REPLY else 4
    steps = _MOST_STEPS
    if count:
        prompts_per_step = min(prompts_per_step, max(count // 8, 1))
        steps = min(max(10 * math.ceil(_EPOCHS * count / prompts_per_step / 10), _FEWEST_STEPS), _MOST_STEPS)
    return {
        "steps": steps,
        "prompts_per_step": prompts_per_step,
        "max_prompt_tokens": _rounded_up(1.25 * prompt + _TEMPLATE_ROOM * (8 if rows[0].get(TOOL_SCHEMAS) else 1)),
        "max_new_tokens": max_new_tokens,
    } | options


def _longest(lengths: Sequence[int]) -> int:
    """The longest but for outliers, which should not set the memory: those over twice the 99th percentile."""
    ordered = sorted(lengths)
    return max(length for length in ordered if length <= 2 * ordered[len(ordered) * 99 // 100])


def _rounded_up(tokens: float) -> int:
    unit = 8 if tokens <= 64 else 64
    return min(unit * math.ceil(tokens / unit), _MOST_TOKENS)
