"""The model-free checks: is what the prompt asks for rewarded, and nothing else?"""

from collections.abc import Iterator

from kit.checks.environment_check import environment_findings
from kit.checks.findings import Finding, Level, quoted, warning
from kit.checks.probe_replies import why_untried
from kit.checks.reward_check import RewardCheck
from kit.checks.template_check import template_findings
from kit.data.splits import Prompts
from kit.recipe import Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rewards.answers.grading import final_gold, grade
from kit.rewards.base import Batch, Failure
from kit.rewards.builtin.matching import FROM_1
from kit.rewards.calling import built_ins, require_columns

_ROWS = 4
_GOLDS = 300
_TASK_GOLDS = 60  # a query may take a while


def model_free(recipe: Recipe, prompts: Prompts, chat: ChatFormat, positions: int | None) -> list[Finding]:
    """Run the checks that need no model. `positions` is the model's context length, if it is known."""
    require_columns(recipe, prompts.columns)
    findings = list(map(warning, prompts.warnings))
    findings += [*_lengths(recipe, prompts, chat, positions), *_golds(recipe, prompts), *_task_golds(recipe, prompts)]
    findings += template_findings(recipe, prompts.first(_ROWS), chat)
    findings += environment_findings(recipe, prompts, chat)
    untried = {name: why for name, function, _ in recipe.rewards if (why := why_untried(recipe, function))}
    findings += [Finding("warning", name, f"{why}, so it was not tried.", True) for name, why in untried.items()]
    if rest := [member for member in recipe.rewards if member.name not in untried]:
        findings += RewardCheck(recipe, rest, prompts.first(_ROWS), chat).findings()
    return findings


def _golds(recipe: Recipe, prompts: Prompts) -> Iterator[Finding]:
    for reason in ("no gold", "gold has no final answer"):
        if prompts.dropped[reason]:
            yield warning(f"{prompts.dropped[reason]:,} rows were dropped: {reason}.")
    checkers = [reward.__name__ for reward in built_ins(recipe.rewards.functions) if reward.gold == "final"]
    golds = [row["answer"] for row in prompts.first(_GOLDS)] if checkers else []
    scores = grade([f"<answer>{final_gold(gold)}</answer>" for gold in golds], golds)
    if failing := [gold for gold, score in zip(golds, scores, strict=True) if score != 1]:
        yield Finding(
            "error" if 2 * len(failing) > len(golds) else "warning",
            checkers[0],
            f"marks {len(failing)} of {len(golds)} golds wrong against themselves, such as {quoted(str(failing[0]))}.",
        )


def _task_golds(recipe: Recipe, prompts: Prompts) -> Iterator[Finding]:
    """Check that each built-in task reward can score the replies made from the data's own golds."""
    for reward in built_ins(recipe.rewards.functions):
        if not (reward.gold and reward.good_reply):
            continue
        rows = prompts.first(_TASK_GOLDS)
        scores = reward.score(Batch.of(rows, [reward.good_reply(row) or "" for row in rows]))
        if reasons := [score.reason for score in scores if isinstance(score, Failure)]:
            # If choices count from 1, the golds that do not fail are all off by one.
            is_shifted = any(FROM_1 in each for each in reasons) and not any(str(row["answer"]) == "0" for row in rows)
            level: Level = "error" if is_shifted or 2 * len(reasons) > len(rows) else "warning"
            yield Finding(level, reward.__name__, f"cannot use {len(reasons)} of {len(rows)} golds: {reasons[0]}")


def _lengths(recipe: Recipe, prompts: Prompts, chat: ChatFormat, positions: int | None) -> Iterator[Finding]:
    grpo = recipe.grpo
    if lost := prompts.dropped["prompt too long"]:
        yield warning(f"Prompts dropped for being over grpo.max_prompt_tokens ({grpo.max_prompt_tokens}): {lost:,}.")
    needed = max(grpo.max_prompt_tokens, grpo.max_new_tokens) if chat.is_encoder_decoder else grpo.context
    if positions and needed > positions:
        yield Finding(
            "error",
            None,
            f"Prompts of {grpo.max_prompt_tokens} tokens and completions of {grpo.max_new_tokens} exceed the "
            f"model's context of {positions}. Lower grpo.max_prompt_tokens or grpo.max_new_tokens.",
        )
    layout = recipe.rewards.layout
    if layout and chat.backend and (shortest := chat.count([layout.reply("So.", "1")])[0]) > grpo.max_new_tokens:
        yield warning(f"The shortest well-formed reply takes {shortest} tokens. Raise grpo.max_new_tokens.")
