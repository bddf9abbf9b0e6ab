"""The multi-turn rollout: episodes in which tools, or a game, answer the model."""

import asyncio
import contextlib
import json
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, TypeVar

import anyio
import numpy as np

from kit.core.episodes import Episode, Interaction, Message, Observation, Row, images_in
from kit.core.protocols import Request, Sample, Sampler, SamplingParams
from kit.data.mapping.prompts import observed
from kit.execution.calls import Called
from kit.execution.event_loop import LoopBlocked
from kit.execution.scheduler import gather, run
from kit.recipe import Recipe
from kit.recipe.step_rewards import pays_steps
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat
from kit.rollouts.instance import Instance
from kit.support.errors import ToolError, UsageError
from kit.support.outage import ServerFull, is_outage
from kit.support.text import message_of, shorten

T = TypeVar("T")
_ROLES = ("system", "user", "assistant")
_LONGEST_TOKEN = 200  # characters, so that a huge result is cut before it is tokenised


class MultiTurn:
    def __init__(self, recipe: Recipe, chat: ChatFormat) -> None:
        self._recipe, self._grpo, self._chat, self._format = recipe, recipe.grpo, chat, ToolFormat(chat)
        self._workers = asyncio.Semaphore(recipe.grpo.tool_workers)
        self._seats = asyncio.Semaphore(seats) if (seats := recipe.grpo.max_environments) else None
        self._open: list[Instance] = []
        self._line = _Line()

    async def __call__(self, row: Row, sampler: Sampler, params: SamplingParams, seed: int) -> Episode:
        async with self._seats or contextlib.nullcontext(), self._line.joined():
            episode = await self._start(row)
            while episode.stop_reason is None:
                sample = await sampler.generate(Request.of(episode, params, seed))
                episode = _within_budget(await self._answered(episode, sample), params.max_new_tokens)
            episode = await _with_own_reward(episode)
            if self._seats or (episode.has_failed and self._line.waiting):
                await episode.instance.close()
        return episode

    async def close(self) -> None:
        instances, self._open, self._line = self._open, [], _Line()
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
            result, error = await instance.reset()
            while isinstance(error, ServerFull) and await self._line.wait():
                result, error = await instance.reset()
            if error:
                return _broken(episode, "reset", error)
            if (observation := observation_in(result)) is None:
                return episode.failed(
                    f"its reset returned {shorten(repr(result), 60)}: return text, None, (observation, info), "
                    "or messages of text that end with a user turn"
                )
            scores = {instance.kind.__name__: 0.0} if pays_steps(instance.kind) else {}
            episode = episode.noting(observation=observation, scores=scores)
            prompt = observed(prompt, self._escaped(observation))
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
        if isinstance(text, tuple) and len(text) in (4, 5) and isinstance(text[-1], dict):
            return self._stepped(episode, *text[:-1])
        if text is None:
            return episode.ended("finished")
        if not isinstance(text, str):
            return episode.failed(
                f"its step returned {shorten(repr(text), 60)}: return text, or None to end, "
                "or (observation, reward, terminated, truncated, info)"
            )
        return self._continued(episode, [{"role": "user", "content": self._capped(_as_text(text))}])

    def _stepped(self, episode: Episode, seen: Any, reward: Any, terminated: Any, truncated: Any = False) -> Episode:
        """The episode after a Gymnasium step, whose reward adds to its score."""
        instance, name = episode.instance, episode.instance.kind.__name__
        if not instance.has("get_reward"):
            if not pays_steps(instance.kind):
                raise UsageError(f"{name}.step returns rewards that nothing counts. Annotate it with `-> tuple`.")
            if not (isinstance(reward, Real) and math.isfinite(reward)):
                return episode.failed(f"its step gave the reward {shorten(repr(reward), 60)}: give a finite number")
            assert episode.interaction
            episode = episode.noting(scores={name: episode.interaction.scores[name] + float(reward)})
        if terminated or truncated:
            return episode.ended("finished" if terminated else "max_turns")
        return self._continued(
            episode, [{"role": "user", "content": self._capped(_as_text("" if seen is None else seen))}]
        )

    def _escaped(self, observation: Observation) -> Observation:
        if isinstance(observation, str):
            return self._chat.as_text(observation)
        return [turn | {"content": self._chat.as_text(turn["content"])} for turn in observation]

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


class _Line:
    """The episodes that found their server full. Each that ends lets one of them try again."""

    def __init__(self) -> None:
        self.waiting: deque[asyncio.Event] = deque()
        self._members = 0

    @contextlib.asynccontextmanager
    async def joined(self) -> AsyncIterator[None]:
        self._members += 1
        try:
            yield
        finally:
            self._members -= 1
            if self.waiting:
                self.waiting.popleft().set()

    async def wait(self) -> bool:
        """False, at once, if no other episode is under way: then somebody else has the server's sessions."""
        if self._members - len(self.waiting) < 2:
            return False
        self.waiting.append(turn := asyncio.Event())
        return await turn.wait()


def observation_in(result: Any) -> Observation | None:
    """The observation in `reset`'s result, or None if it has no known form. Gymnasium's `info` is left out."""
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    value = result[0] if is_pair else result
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        are_text = all(turn["role"] in _ROLES and isinstance(turn.get("content"), str) for turn in value)
        if not are_text or value[-1]["role"] != "user" or any(turn.get("tool_calls") for turn in value):
            return None
        return [{"role": turn["role"], "content": _as_text(turn["content"])} for turn in value]
    if value is None:
        return ""
    return _as_text(value) if is_pair or isinstance(value, str) else None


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
    """A list or a dict is shown as JSON, where it has a spelling in that. So is an array, with no item left out."""

    def as_json(inner: Any) -> Any:
        return inner.tolist() if isinstance(inner, np.ndarray | np.generic) else str(inner)

    value = value.tolist() if isinstance(value, np.ndarray) else value
    try:
        text = json.dumps(value, ensure_ascii=False, default=as_json) if isinstance(value, list | dict) else str(value)
    except (TypeError, ValueError, RecursionError):
        text = shorten(repr(type(value)), 100) if isinstance(value, int) else str(value)
    return text.encode(errors="replace").decode()


def _described(error: BaseException) -> str:
    return message_of(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {message_of(error)}"


def _broken(episode: Episode, method: str, error: BaseException) -> Episode:
    return episode.failed(f"its {method} raised {shorten(_described(error), 300)}", is_outage(error))
