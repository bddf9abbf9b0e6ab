"""The model-free checks: is what the prompt asks for rewarded, and nothing else?"""

import inspect
from collections.abc import Iterator

from kit.checks.environment_check import environment_findings
from kit.checks.findings import Finding, warning
from kit.checks.probe_replies import why_untried
from kit.checks.reward_check import RewardCheck
from kit.checks.template_check import template_findings
from kit.core.episodes import Row
from kit.data.splits import Prompts
from kit.recipe import Bundle, Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rewards.builtin.tool_calls import gold_calls
from kit.rewards.calling import built_ins, require_columns

_ROWS, _ROWS_FOR_CALLS = 4, 200


def model_free(recipe: Recipe, prompts: Prompts, chat: ChatFormat, positions: int | None) -> list[Finding]:
    """Run the checks that need no model. `positions` is the model's context length, if it is known."""
    require_columns(recipe, prompts.columns)
    findings = list(map(warning, prompts.warnings))
    findings += [*_lengths(recipe, prompts, chat, positions), *_rows(prompts), *_unsent(recipe)]
    if not (recipe.teacher or any(recipe.rewards.weights)):
        findings.append(
            Finding("error", None, "Every reward has weight 0, and no teacher stands in. Give one a weight.")
        )
    findings += template_findings(recipe, prompts.first(_ROWS), chat)
    findings += environment_findings(recipe, prompts, chat)
    untried = {name: why for name, function, _ in recipe.rewards if (why := why_untried(recipe, function))}
    findings += [Finding("warning", name, f"{why}, so it was not tried.", True) for name, why in untried.items()]
    if rest := [member for member in recipe.rewards if member.name not in untried]:
        if not any(recipe.rewards.weights):  # they must still tell junk from a good reply, for the verdict
            rest = [*Bundle([member.function for member in rest], recipe.rewards.layout)]
        findings += RewardCheck(recipe, rest, _telling_rows(recipe, prompts), chat).findings()
    return findings


def _telling_rows(recipe: Recipe, prompts: Prompts) -> list[Row]:
    """The rows to try junk on. Where no call is right any words are, so rows that want a call come first."""
    if all(reward.__name__ != "tool_call" for reward in built_ins(recipe.rewards.functions)):
        return prompts.first(_ROWS)
    return sorted(prompts.first(_ROWS_FOR_CALLS), key=lambda row: not gold_calls(row.get("answer")))[:_ROWS]


def _rows(prompts: Prompts) -> Iterator[Finding]:
    for reason in ("no gold", "gold has no final answer"):
        if prompts.dropped[reason]:
            yield warning(f"{prompts.dropped[reason]:,} rows were dropped: {reason}.")
    if prompts.proof.error:
        yield Finding("error", None, prompts.proof.error)


def _unsent(recipe: Recipe) -> Iterator[Finding]:
    """The settings that reach an agent only in `messages`."""
    parameters = inspect.signature(recipe.agent).parameters.values() if recipe.agent else []
    if recipe.agent and not any(each.name == "messages" or each.kind is each.VAR_KEYWORD for each in parameters):
        for name in filter(lambda name: getattr(recipe.data, name), ("system", "example")):
            yield warning(f"The model never sees data.{name}: the agent takes no `messages`. Send those, or unset it.")


def _lengths(recipe: Recipe, prompts: Prompts, chat: ChatFormat, positions: int | None) -> Iterator[Finding]:
    grpo = recipe.grpo
    if lost := prompts.dropped["prompt too long"]:
        yield warning(f"Prompts dropped for being over grpo.max_prompt_tokens ({grpo.max_prompt_tokens}): {lost:,}.")
    needed = max(grpo.max_prompt_tokens, grpo.max_new_tokens) if chat.is_encoder_decoder else grpo.context
    room = recipe.grpo_with_hints.context - grpo.context
    if positions and needed > positions:
        yield Finding(
            "error",
            None,
            f"Prompts of {grpo.max_prompt_tokens} tokens and completions of {grpo.max_new_tokens} exceed the "
            f"model's context of {positions}. Lower grpo.max_prompt_tokens or grpo.max_new_tokens.",
        )
    elif positions and recipe.teacher and not recipe.teacher.model and needed + room > positions:
        message = f"With its hint the model would read {needed + room:,} tokens, and its context is {positions:,}."
        yield Finding("error", None, f"{message} Lower teacher.hint_tokens.")
    layout = recipe.rewards.layout
    if layout and chat.backend and (shortest := chat.count([layout.reply("So.", "1")])[0]) > grpo.max_new_tokens:
        yield warning(f"The shortest well-formed reply takes {shortest} tokens. Raise grpo.max_new_tokens.")
