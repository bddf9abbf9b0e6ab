"""The multi-turn rollout: episodes in which tools, or a game, answer the model."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import anyio

from kit.core.episodes import Episode, Interaction, Message, Row, images_in
from kit.core.protocols import Request, Sample, Sampler, SamplingParams
from kit.data.mapping.prompts import observed
from kit.execution.calls import Called
from kit.execution.event_loop import LoopBlocked
from kit.execution.scheduler import gather, run
from kit.recipe import Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat
from kit.rollouts.instance import Instance
from kit.support.errors import ToolError
from kit.support.outage import is_outage
from kit.support.text import message_of, shorten

T = TypeVar("T")
_LONGEST_TOKEN = 200  # characters, so that a huge result is cut before it is tokenised


class MultiTurn:
    def __init__(self, recipe: Recipe, chat: ChatFormat) -> None:
        self._recipe, self._grpo, self._chat, self._format = recipe, recipe.grpo, chat, ToolFormat(chat)
        self._workers = asyncio.Semaphore(recipe.grpo.tool_workers)
        self._seats = asyncio.Semaphore(seats) if (seats := recipe.grpo.max_environments) else None
        self._open: list[Instance] = []

    async def __call__(self, row: Row, sampler: Sampler, params: SamplingParams, seed: int) -> Episode:
        async with self._seats or contextlib.nullcontext():
            episode = await self._start(row)
            while episode.stop_reason is None:
                sample = await sampler.generate(Request.of(episode, params, seed))
                episode = _within_budget(await self._answered(episode, sample), params.max_new_tokens)
            episode = await _with_own_reward(episode)
            if self._seats:
                await episode.instance.close()
        return episode

    async def close(self) -> None:
        instances, self._open = self._open, []
        await gather(instance.close() for instance in instances)

    def at_start(self, row: Row, look: Callable[[Episode], T]) -> T:
        """Look at an episode as `reset` leaves it, while its environment is open."""

        async def looked() -> T:
            try:
                return look(await self._start(row))
            finally:
                with anyio.CancelScope(shield=True):
                    await self.close()

        return run(looked)

    async def _start(self, row: Row) -> Episode:
        instance = Instance(self._recipe, row, self._workers)
        self._open.append(instance)
        episode, prompt = Episode([], interaction=Interaction(), instance=instance), row["prompt"]
        if instance.kind:
            observation, error = await instance.reset()
            if error:
                return _broken(episode, "reset", error)
            if not isinstance(observation, str | None):  # Gymnasium's pair would show the model its `info`
                return episode.failed(f"its reset returned {shorten(repr(observation), 60)}: return text, or None")
            episode = episode.noting(observation=_as_text(observation or ""))
            prompt = observed(prompt, self._chat.as_text(episode.observation))
            if not (prompt[-1]["content"].strip() or images_in(prompt)):
                return episode.failed("its reset returned no text, and the row has no prompt")
        # The model-free check may have no tokenizer.
        begun = self._format.begin(prompt, instance.schemas) if self._chat.backend else episode
        ids, limit = begun.prompt_ids, self._grpo.max_prompt_tokens
        if len(ids) > limit and episode.observation:
            return episode.failed(
                f"with its reset's text the prompt is {len(ids)} tokens: raise grpo.max_prompt_tokens"
            )
        instance.opening = self._chat.opening_of(prompt)
        return replace(begun, interaction=episode.interaction, instance=instance)

    async def _answered(self, episode: Episode, sample: Sample) -> Episode:
        """The episode with the model's turn added, and then either answered or ended."""
        instance = episode.instance
        turn = self._format.read(sample.ids, instance.opening, instance.schemas if sample.is_finished else None)
        calls = turn.message.get("tool_calls", [])
        episode = episode.with_model_turn(sample.ids, sample.log_probs, turn.message)
        episode = episode.counting(calls=len(calls) + bool(turn.problem))
        if not sample.is_finished:
            return episode.ended("truncated")

        if turn.problem:
            text = f"Error: your tool call could not be read: {turn.problem}"
            return self._continued(episode.counting(errors=[text]), [{"role": "user", "content": self._capped(text)}])
        if calls:
            if self._is_last(episode) and not instance.kind:  # only what changes an environment can still matter
                return episode.ended("max_turns")
            results = await gather(instance.call(**call["function"]) for call in calls)
            if blocked := next((each.error for each in results if isinstance(each.error, LoopBlocked)), None):
                return _broken(episode, "tool", blocked)
            replies = list(map(self._result, calls, results))
            errors = [reply["content"] for reply, result in zip(replies, results, strict=True) if result.error]
            return self._continued(episode.counting(errors=errors), replies)
        if not instance.is_game:
            return episode.ended("finished")

        text, error = await instance.ask("step", turn.message["content"])
        if error:
            return _broken(episode, "step", error)
        if text is None:
            return episode.ended("finished")
        if not isinstance(text, str):
            return episode.failed(f"its step returned {shorten(repr(text), 60)}: return text, or None to end")
        return self._continued(episode, [{"role": "user", "content": self._capped(_as_text(text))}])

    def _continued(self, episode: Episode, replies: Sequence[Message]) -> Episode:
        if episode.instance.is_done:
            return episode.ended("finished")
        if self._is_last(episode):
            return episode.ended("max_turns")
        ids = self._format.between(episode.completion_ids[-1], list(replies), episode.instance.schemas)
        opening = self._chat.opening
        episode.instance.opening = opening if self._chat.decode_continuation(ids).endswith(opening) else ""
        return episode.with_environment_turn(ids, *replies)

    def _is_last(self, episode: Episode) -> bool:
        return episode.turns == self._grpo.max_turns

    def _result(self, call: dict[str, Any], result: Called) -> Message:
        text = f"Error: {_described(result.error)}" if result.error else result.value
        return {"role": "tool", "name": call["function"]["name"], "content": self._capped(_as_text(text))}

    def _capped(self, text: str) -> str:
        limit = self._grpo.max_tool_tokens or max(self._grpo.max_new_tokens // 2, 1)
        head = text[: limit * _LONGEST_TOKEN]
        if (excess := self._chat.count([head])[0] - limit) > 0:
            head = self._chat.cut(head, excess)
        return text if head == text else f"{head}\n[truncated: {len(text) - len(head):,} more characters]"


async def _with_own_reward(episode: Episode) -> Episode:
    instance = episode.instance
    if episode.has_failed or not instance.has("get_reward"):
        return episode
    score, error = await instance.ask("get_reward")
    return _broken(episode, "get_reward", error) if error else episode.noting(scores={instance.kind.__name__: score})


def _within_budget(episode: Episode, budget: int) -> Episode:
    """An episode that has no room for another turn ends with the model's last, without what answered it."""
    if episode.stop_reason or len(episode.completion_ids) < budget:
        return episode
    end = len(episode.loss_mask) - episode.loss_mask[::-1].index(1)
    last = max(i for i, message in enumerate(episode.messages) if message["role"] == "assistant")
    return replace(
        episode,
        completion_ids=episode.completion_ids[:end],
        loss_mask=episode.loss_mask[:end],
        sampler_log_probs=episode.sampler_log_probs[:end],
        messages=episode.messages[: last + 1],
        stop_reason="truncated",
    )


def _as_text(value: Any) -> str:
    """A list or a dict is shown as JSON, where it has a spelling in that."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    except (TypeError, ValueError, RecursionError):
        text = shorten(repr(type(value)), 100) if isinstance(value, int) else str(value)
    return text.encode(errors="replace").decode()


def _described(error: BaseException) -> str:
    return message_of(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {message_of(error)}"


def _broken(episode: Episode, method: str, error: BaseException) -> Episode:
    return episode.failed(f"its {method} raised {shorten(_described(error), 300)}", is_outage(error))
