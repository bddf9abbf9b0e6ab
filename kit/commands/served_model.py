"""A trained model's answers to chat requests. Each is made from its request alone, and nothing of it is kept."""

import itertools
import json
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from kit.commands.served_prompt import ONLY_TEXT, served_prompt
from kit.commands.trained_model import TrainedModel
from kit.core.episodes import CONTEXT, Message, images_in
from kit.core.protocols import Request
from kit.data.mapping.tool_schemas import schemas_in
from kit.execution.threads import Strand, finished
from kit.rendering.tool_format import Schema, ToolFormat
from kit.rollouts.chat_turns import LONGEST_TOKEN, ChatTurns, Opened, follows, require_what_was_asked, with_format
from kit.rollouts.conversation import as_context
from kit.runs import files
from kit.runs.folder import RunFolder
from kit.serving.chat_api import ApiError, Reply, ServedRequest
from kit.support.errors import UsageError, one_line

T = TypeVar("T")


class ServedModel:
    def __init__(self, model: TrainedModel) -> None:
        """Load the model, unless its requests could not be prompted as in training."""
        self._model, self._trained = model, model.info.recipe
        if not self._trained.agent:
            model.require_code("data.map")
        if model.info.has_images:
            raise UsageError("The run was trained on images, and requests hold only text. Serve its export with vLLM.")
        self._format = ToolFormat(model.chat)
        self._tokens = ChatTurns(model.chat, self._format)
        self._strand = Strand()
        self._first_request = _first_request(model.folder) if self._trained.agent else ""

    async def answer(self, asked: ServedRequest) -> Reply:
        tools = self._tools(asked)
        (episode, opening), forced = await self._aside(lambda: self._prompt(asked, tools))
        ids, params = episode.token_ids + forced, asked.sampling(self._model.params)
        most = self._most_tokens(asked, len(ids), len(episode.prompt_ids))
        params = replace(params, max_new_tokens=most, stop=(*params.stop, *asked.stop))
        seed = secrets.randbits(63) if asked.seed is None else asked.seed % 2**63
        sample = await self._model.sampler.generate(Request(ids, params, seed))
        reply = await self._aside(lambda: self._tokens.read(forced, sample, opening, asked, tools).reply)
        if sample.is_finished:
            await self._aside(lambda: require_what_was_asked(asked, reply.turn))
        return reply._replace(prompt_tokens=len(ids), completion_tokens=len(sample.ids))

    def close(self) -> None:
        self._strand.close()

    async def _aside(self, work: Callable[[], T]) -> T:
        """Off the event loop, so that one long text does not hold up the batch that is being decoded."""
        return (await finished(self._strand.submit(work))).result()

    def _tools(self, asked: ServedRequest) -> list[Schema]:
        """The request's tools, or else the run's. One of the run's keeps what requests lack, such as `return`."""
        given = [tool.as_schema() for tool in asked.tools]
        if self._trained.agent:
            return given
        own = list(self._model.info.tools or ())
        known = {json.dumps(schemas_in(schema), sort_keys=True): schema for schema in own}
        return [known.get(json.dumps([each], sort_keys=True), each) for each in schemas_in(given) or ()] or own

    def _prompt(self, asked: ServedRequest, tools: list[Schema]) -> tuple[Opened, list[int]]:
        """The tokens that training would hold here: the first messages rendered whole, and each exchange appended."""
        turns, context = asked.turns(), self._model.recipe.grpo.context
        is_shortened = self._trained.data.shorten and not self._trained.agent
        if not is_shortened and len(json.dumps([turns, tools])) > context * LONGEST_TOKEN:
            raise _too_long(f"The prompt is over the run's context of {context:,} tokens. Shorten it.")
        bounds = self._exchanges(turns)
        try:
            opened = self._begun(turns[: bounds[0]], asked, tools)
            for start, end in itertools.pairwise(bounds):
                thought = asked.messages[start].reasoning_content
                episode = self._tokens.rewritten(opened.episode, turns[start], thought, tools)
                opened = self._tokens.appended(episode, with_format(turns[start + 1 : end], asked), tools)
            return opened, self._tokens.forced(asked, tools)
        except ApiError:
            raise
        except Exception as error:  # a template, or the recipe's code, may raise anything at a client's messages
            raise ApiError(one_line(error), "invalid_value", "messages") from None

    def _exchanges(self, turns: list[Message]) -> list[int]:
        """Where each exchange that training would have appended begins, and where the last ends."""
        trained, bounds = self._trained, [len(turns)]
        for start in reversed(range(1, len(turns))):
            if turns[start]["role"] != "assistant":
                continue
            added = turns[start + 1 : bounds[0]]
            are_results = trained.tools and all(turn["role"] == "tool" for turn in added)
            is_answered = (trained.agent or trained.environment or are_results) and follows(turns[start], added)
            is_example = f"{as_context(turns[start - 1 : start + 1])['content']}\n\n" in self._first_request
            if is_example or not (is_answered and turns[start - 1]["role"] in ("user", "tool")):
                break
            bounds.insert(0, start)
        return bounds

    def _begun(self, turns: list[Message], asked: ServedRequest, tools: list[Schema]) -> Opened:
        if self._trained.agent:  # it frames its own messages
            return self._tokens.begun(with_format(turns, asked), tools)
        prompt = served_prompt(self._model, turns, lambda each: self._format.length(with_format(each, asked), tools))
        if images_in(prompt := with_format(prompt, asked)):
            raise UsageError(ONLY_TEXT)
        return Opened(self._format.begin(prompt, tools or None), self._model.chat.opening_of(prompt))

    def _most_tokens(self, asked: ServedRequest, prompt: int, first: int) -> int:
        """Of the `prompt` tokens, `first` began the episode. Training counted the rest as part of the reply."""
        grpo, most = self._model.recipe.grpo, asked.most_tokens
        longest, room = grpo.context - 1, grpo.context - prompt
        if self._model.chat.is_encoder_decoder:
            longest, room = grpo.max_prompt_tokens, grpo.max_new_tokens
        if prompt > longest:
            raise _too_long(f"The prompt is {prompt:,} tokens, and the run's context takes {longest:,}. Shorten it.")
        if most and most > room and not self._trained.agent:  # whose limit was cut to fit in training too
            raise _too_long(
                f"The prompt is {prompt:,} tokens, which leaves {room:,} of the run's context for the reply, and not "
                f"{most:,}. Lower max_tokens, or leave it out."
            )
        if not most and first > grpo.max_prompt_tokens and not self._trained.agent:
            raise _too_long(
                f"The prompt is {first:,} tokens, over the run's grpo.max_prompt_tokens of {grpo.max_prompt_tokens:,}. "
                f"Shorten it, or set max_tokens to at most {room:,}."
            )
        return min(room, most or grpo.max_new_tokens)


def _first_request(run: RunFolder) -> str:
    """One that the agent began an episode with, as text. Its assistant turns are examples, and not the model's."""
    for line in files.read_lines(run.rollouts_file):
        for first in (line.get("messages") or ())[:1]:
            return str((first if first["role"] == CONTEXT else as_context(line["prompt"]))["content"])
    return ""


def _too_long(message: str) -> ApiError:
    return ApiError(message, "context_length_exceeded", "messages")
