"""Episodes in which tools, or a game, answer the model."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kit.core.episodes import Episode, Interaction, Message, Row, images_in
from kit.core.protocols import Sample
from kit.data.mapping.prompts import observed
from kit.data.mapping.tool_schemas import factory_for
from kit.recipe import Recipe
from kit.rendering.chat_format import ChatFormat
from kit.rendering.tool_format import ToolFormat, Turn
from kit.rollouts.instance import Instance
from kit.rollouts.runner import Job, Outcome, Runner
from kit.support.errors import ToolError
from kit.support.outage import is_outage
from kit.support.text import redact, shorten

_LONGEST_TOKEN = 200  # characters, so that a huge result is cut before it is tokenised


class MultiTurn:
    def __init__(self, recipe: Recipe, chat: ChatFormat) -> None:
        self._recipe, self._grpo, self._chat, self._format = recipe, recipe.grpo, chat, ToolFormat(chat)
        self._runner = Runner(recipe.grpo.tool_timeout, recipe.grpo.tool_workers)
        self._open: list[Instance] = []

    def start(self, row: Row, count: int) -> list[Episode]:
        """One after another, since each `reset` has the global generators to itself."""
        return [self._start(row) for _ in range(count)]

    def respond(self, episodes: Sequence[Episode], samples: Sequence[Sample]) -> list[Episode]:
        pairs = list(zip(episodes, samples, strict=True))
        turns = self._format.read(
            [(s.ids, e.instance.opening, e.instance.schemas if s.is_finished else None) for e, s in pairs]
        )
        episodes = [self._with_turn(e, sample, turn) for (e, sample), turn in zip(pairs, turns, strict=True)]
        jobs = [self._jobs(episode, turn) for episode, turn in zip(episodes, turns, strict=True)]
        outcomes = iter(self._runner.run([job for own in jobs for job in own]))
        return [
            self._answered(episode, turn, list(itertools.islice(outcomes, len(own))))
            for episode, turn, own in zip(episodes, turns, jobs, strict=True)
        ]

    def finish(self, episodes: Sequence[Episode]) -> list[Episode]:
        finished = list(episodes)
        asked = [i for i, e in enumerate(episodes) if not e.has_failed and e.instance.has("get_reward")]
        outcomes = self._runner.run([episodes[i].instance.ask("get_reward") for i in asked])
        for i, (score, error) in zip(asked, outcomes, strict=True):
            episode = episodes[i]
            scores = {episode.instance.kind.__name__: score}
            finished[i] = _broken(episode, "get_reward", error) if error else episode.noting(scores=scores)
        return finished

    def close(self) -> None:
        instances, self._open = self._open, []
        self._runner.run([instance.ask("close") for instance in instances if instance.has("close")])
        for instance in instances:
            instance.strand.close()

    def _start(self, row: Row) -> Episode:
        instance = Instance(self._recipe.tools, factory_for(self._recipe, row), row)
        self._open.append(instance)
        episode, prompt = Episode([], interaction=Interaction(), instance=instance), row["prompt"]
        if instance.kind:
            ((observation, error),) = self._runner.run([instance.reset()])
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

    def _with_turn(self, episode: Episode, sample: Sample, turn: Turn) -> Episode:
        episode = episode.with_model_turn(sample.ids, sample.log_probs, turn.message)
        episode = episode.counting(calls=len(turn.message.get("tool_calls", [])) + bool(turn.problem))
        if not sample.is_finished:
            return episode.ended("truncated")
        if not (turn.problem or "tool_calls" in turn.message or episode.instance.is_game):
            return episode.ended("finished")
        return episode

    def _jobs(self, episode: Episode, turn: Turn) -> list[Job]:
        instance = episode.instance
        # In a last turn, only what changes the environment can still matter.
        if episode.stop_reason or turn.problem or (self._is_last(episode) and not instance.kind):
            return []
        if calls := turn.message.get("tool_calls"):
            return [instance.call(**call["function"]) for call in calls]
        return [instance.ask("step", turn.message["content"])]

    def _answered(self, episode: Episode, turn: Turn, outcomes: Sequence[Outcome]) -> Episode:
        if episode.stop_reason:
            return episode
        if turn.problem:
            text = f"Error: your tool call could not be read: {turn.problem}"
            episode, replies = episode.counting(errors=[text]), [{"role": "user", "content": self._capped(text)}]
        elif calls := turn.message.get("tool_calls"):
            replies = [self._result(call, outcome) for call, outcome in zip(calls, outcomes, strict=False)]
            errors = [reply["content"] for reply, outcome in zip(replies, outcomes, strict=True) if outcome.error]
            episode = episode.counting(errors=errors)
        else:
            ((said, error),) = outcomes
            if error:
                return _broken(episode, "step", error)
            if said is None:
                return episode.ended("finished")
            if not isinstance(said, str):
                return episode.failed(f"its step returned {shorten(repr(said), 60)}: return text, or None to end")
            replies = [{"role": "user", "content": self._capped(_as_text(said))}]

        if episode.instance.is_done:
            return episode.ended("finished")
        if self._is_last(episode):
            return episode.ended("max_turns")
        ids = self._format.between(episode.completion_ids[-1], replies, episode.instance.schemas)
        opening = self._chat.opening
        episode.instance.opening = opening if self._chat.decode_continuation(ids).endswith(opening) else ""
        return episode.with_environment_turn(ids, *replies)

    def _is_last(self, episode: Episode) -> bool:
        return episode.turns == self._grpo.max_turns

    def _result(self, call: dict[str, Any], outcome: Outcome) -> Message:
        text = f"Error: {_described(outcome.error)}" if outcome.error else outcome.value
        return {"role": "tool", "name": call["function"]["name"], "content": self._capped(_as_text(text))}

    def _capped(self, text: str) -> str:
        limit = self._grpo.max_tool_tokens or max(self._grpo.max_new_tokens // 2, 1)
        head = text[: limit * _LONGEST_TOKEN]
        if (excess := self._chat.count([head])[0] - limit) > 0:
            head = self._chat.cut(head, excess)
        return text if head == text else f"{head}\n[truncated: {len(text) - len(head):,} more characters]"


def _as_text(value: Any) -> str:
    """A list or a dict is shown as JSON, where it has a spelling in that."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    except (TypeError, ValueError, RecursionError):
        text = shorten(repr(type(value)), 100) if isinstance(value, int) else str(value)
    return text.encode(errors="replace").decode()


def _described(error: BaseException) -> str:
    return redact(str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}")


def _broken(episode: Episode, method: str, error: BaseException) -> Episode:
    return episode.failed(f"its {method} raised {shorten(_described(error), 300)}", is_outage(error))
