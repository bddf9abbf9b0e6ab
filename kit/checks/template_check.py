"""Does the chat template show the model the whole prompt, and let it write what is rewarded?"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from kit.checks import probe_replies
from kit.checks.findings import Finding, quoted, warning
from kit.core.episodes import Row
from kit.data import reply_forms
from kit.data.conversations import REPLY
from kit.data.examples import worked_examples
from kit.data.mapping.tool_schemas import TOOL_SCHEMAS
from kit.recipe import Bundle, Recipe
from kit.recipe.layout import TAG_NAME
from kit.rendering.chat_format import ChatFormat, Messages
from kit.rendering.tags import open_tag
from kit.rendering.tool_format import ToolFormat
from kit.rewards.base import Batch
from kit.rewards.calling import built_ins
from kit.rewards.scoring import Scorer

_MOST_PIECES = 20  # of one turn; each costs a rendering
_WORKED_REPLIES = 20


def template_findings(recipe: Recipe, rows: list[Row], chat: ChatFormat) -> list[Finding]:
    """Check the chat template, by rendering these rows' prompts."""
    first = rows[0]
    with_tools = ToolFormat(chat)
    findings = [f for row in rows for f in _lost_turns(row["prompt"], with_tools.chat if TOOL_SCHEMAS in row else chat)]
    findings += _lost_example(recipe, first["prompt"], chat)
    findings += [*_closed_block(recipe, first["prompt"], chat), *_reply_start(recipe, first, chat)]
    findings += [*_warm_start(recipe, first["prompt"], chat), *_early_stop(recipe), *_no_stop(recipe, chat)]
    return list(dict.fromkeys(findings))


def _lost_turns(prompt: Messages, chat: ChatFormat) -> Iterator[Finding]:
    fix = "Set model.chat_template to one that shows it; `kit data` prints what the model sees."
    asked = max(i for i, turn in enumerate(prompt) if turn["role"] == "user")
    if _ignores(chat, prompt, asked, content="Some other question?"):
        yield Finding("error", None, f"The chat template drops the question, so the model never sees it. {fix}")
    elif _lost_piece(chat, prompt, asked):
        yield warning(f"The chat template drops part of the question. {fix}")
    for i, turn in enumerate(prompt):
        if turn["role"] == "system" and (lost := _lost_piece(chat, prompt, i)):
            yield warning(f"The chat template drops {quoted(lost, 60)} from the system prompt. {fix}")
        if turn.get("tool_calls") and _ignores(chat, prompt, i, tool_calls=[]):
            yield warning(f"The chat template drops a tool call from the prompt. {fix}")
        if turn["role"] == "tool" and _ignores(chat, prompt, i, content="Some other result."):
            yield warning(f"The chat template drops a tool's result from the prompt. {fix}")


def _lost_example(recipe: Recipe, prompt: Messages, chat: ChatFormat) -> Iterator[Finding]:
    shown = [i for i, turn in enumerate(prompt) if turn["content"] in (recipe.data.example or ())]
    if lost := next(filter(None, (_lost_piece(chat, prompt, i) for i in shown)), None):
        yield warning(
            f"The chat template drops {quoted(lost, 60)} from data.example, as many do with an earlier turn's "
            "thinking. Show the example in data.system instead, or set model.chat_template."
        )


def _lost_piece(chat: ChatFormat, prompt: Messages, index: int) -> str | None:
    """A line of a turn, the text between two of its tags, or a tag, that does not reach the model."""
    content, rendered = prompt[index]["content"], chat.render(prompt)
    if content.strip() in rendered:
        return None
    pieces = [piece for piece in re.finditer(r"<[^<>\n]*>|([^<\s][^<\n]*)", content) if piece[1]]
    for piece in pieces[:_MOST_PIECES]:
        if _ignores(chat, prompt, index, content=f"{content[: piece.start()]}§{content[piece.start() :]}"):
            return piece[1]
    tags = re.findall(f"</?{TAG_NAME}>", content)
    return next((tag for tag in tags if tag.casefold() not in rendered.casefold()), None)


def _ignores(chat: ChatFormat, prompt: Messages, index: int, **changes: Any) -> bool:
    """Whether the template ignores a change to a turn. A search for the text would accuse one that escapes it."""
    changed = [turn | changes if i == index else turn for i, turn in enumerate(prompt)]
    try:
        return chat.render(changed) == chat.render(prompt)
    except TemplateError:
        return False


def _closed_block(recipe: Recipe, prompt: Messages, chat: ChatFormat) -> Iterator[Finding]:
    tag = _closed_tag(chat, prompt)
    tagged = [reward.options.get("tags", ()) for reward in built_ins(recipe.rewards.functions)]
    is_asked = any(f"<{tag}>" in turn["content"] for turn in prompt if turn["content"])
    if tag and (is_asked or any(tag in tags for tags in tagged)):
        yield warning(
            f"The chat template closes <{tag}> before the model writes, but the recipe asks for a <{tag}> block. "
            f"Rewards see only what follows, so a reply that skips it misses the format. "
            f"Use a layout without <{tag}>, or {_way_out(chat, prompt, True)}."
        )


def _reply_start(recipe: Recipe, row: Row, chat: ChatFormat) -> Iterator[Finding]:
    """Score ideal replies as they are, and as rewards will see them: behind what the template starts them with."""
    prompt = row["prompt"]
    opening = chat.opening_of(prompt)
    if prompt[-1]["role"] == "assistant" and not open_tag(opening):
        return  # the data's own start of a reply, which no ideal reply can be fitted to
    start = opening or ("" if recipe.fixed_warm_start else chat.lead_of(prompt))
    if not start.strip():
        return
    tag = re.match(rf"\s*<({TAG_NAME})>", start)
    wants_final = any(reward.gold == "final" for reward in built_ins(recipe.rewards.functions))
    ideal = probe_replies.ideal(reply_forms.form_of(recipe, [row]), reply_forms.gold_of(row, wants_final))
    if tag and any(text.startswith(tag[0].strip()) for text in ideal):
        return
    seen = [start + text for text in ideal]
    if tag and opening:
        seen += [f"{start}{probe_replies.SHORT_WORKING}\n</{tag[1]}>\n{text}" for text in ideal]
    wanted, left = (_rewarded(recipe, row, texts, chat) for texts in (ideal, seen))
    cause = "The prompt opens every reply with" if opening else "By its chat template, this model starts a reply with"
    fix = f"Use a layout that starts with <{tag[1]}>" if tag else "Use a reward that allows it, such as soft_format"
    for name in sorted(wanted - left):
        yield warning(
            f"gives nothing to an ideal reply that follows {quoted(start, 60)}. {cause} that. "
            f"{fix}, or {_way_out(chat, prompt, False)}.",
            name,
        )


def _rewarded(recipe: Recipe, row: Row, texts: list[str], chat: ChatFormat) -> set[str]:
    """The rewards that can be tried, and give one of these replies something."""
    members = [member for member in recipe.rewards if not probe_replies.why_untried(recipe, member.function)]
    if not members:
        return set()
    batch = Batch.of([row] * len(texts), texts, list(map(chat.rough_ids, texts)))
    results = Scorer(Bundle(members), recipe.grpo.reward_timeout)(batch)
    return {name for result in results for name, score in result.scores.items() if score and score > 0}


def _warm_start(recipe: Recipe, prompt: Messages, chat: ChatFormat) -> Iterator[Finding]:
    """Check that worked replies' thinking suits the template. They are appended as tokens, so none is dropped."""
    opened, closed = open_tag(chat.opening_of(prompt)).strip("<> \n"), _closed_tag(chat, prompt)
    if not (recipe.fixed_warm_start and (opened or closed)):
        return
    worked = [row[REPLY] for row in worked_examples(recipe, chat, []).first(_WORKED_REPLIES)]
    if closed and any(f"</{closed}>" in reply for reply in worked):
        yield warning(
            f"The chat template closes <{closed}> before the warm start's replies, which would teach a second "
            f"block of thinking. Take theirs out, or {_way_out(chat, prompt, True)}."
        )
    is_paired = f"</{opened}>" in chat.template or chat.token_id(f"</{opened}>") is not None
    if opened and is_paired and not all(f"</{opened}>" in reply for reply in worked):
        yield warning(
            f"The chat template opens <{opened}>, and the warm start's replies would teach the model never to "
            f"close it. Give them a <{opened}> block, or {_way_out(chat, prompt, False)}."
        )


def _early_stop(recipe: Recipe) -> Iterator[Finding]:
    if layout := recipe.rewards.layout:
        unfinished = layout.reply(probe_replies.SHORT_WORKING, "1")[:-1]
        for string in recipe.grpo.stop:
            if string in unfinished:
                yield warning(f"grpo.stop holds {quoted(string, 60)}, which ends a reply before {layout.markers[-1]}.")


def _no_stop(recipe: Recipe, chat: ChatFormat) -> Iterator[Finding]:
    closing = chat.closing.strip()
    if not (closing and chat.backend) or any(string in chat.closing for string in recipe.grpo.stop):
        return
    if set(chat.stop_ids).isdisjoint(chat.rough_ids(closing)):
        yield warning(
            f"The chat template ends a reply with {quoted(closing, 60)}, which holds no stop token of this model. "
            "Add it to grpo.stop, or end replies with eos_token in model.chat_template."
        )


def _closed_tag(chat: ChatFormat, prompt: Messages) -> str:
    """The name of a block that the template has opened and closed, empty, just before the reply."""
    before = chat.render(prompt).rstrip().removesuffix(chat.opening_of(prompt).strip())[-200:]
    match = re.search(rf"<({TAG_NAME})>\s*</\1>\s*\Z", before)
    return match[1] if match and not any(match[0].strip() in turn["content"] for turn in prompt[-1:]) else ""


def _way_out(chat: ChatFormat, prompt: Messages, thinks: bool) -> str:
    """The fix to suggest: the template's `enable_thinking` switch, where that makes a difference."""
    switched = replace(chat, variables={**chat.variables, "enable_thinking": thinks})
    try:
        has_switch = switched.render(prompt) != chat.render(prompt)
    except TemplateError:
        has_switch = False
    return f"set enable_thinking={thinks} in grpo.chat_template_kwargs" if has_switch else "set model.chat_template"
