"""OpenAI's chat completions: what a request may hold, and the shapes of replies and errors."""

import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, Self

import jsonschema
import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from kit.core.protocols import SamplingParams
from kit.recipe.environment import MOST_TOOLS
from kit.support.text import shorten

Json = dict[str, Any]
MODEL = "policy"
"""The model's name. It has no slash, which frameworks read as a provider's prefix."""
_MOST_MESSAGES, _MOST_STOPS, _LONGEST_STOP = 2048, 16, 1000
_NEARLY_ZERO = 1e-5
# Training sets how tokens are drawn, though a ServedRequest may. The rest change nothing in a reply.
_IGNORED = {
    "model", "temperature", "top_p", "top_k", "min_p", "seed", "user", "metadata", "store", "service_tier",
    "safety_identifier", "prompt_cache_key", "prompt_cache_retention",
}  # fmt: skip
_NEUTRAL: Json = {
    "n": 1, "frequency_penalty": 0, "presence_penalty": 0, "logprobs": False, "top_logprobs": 0, "logit_bias": {},
    "modalities": ["text"],
}  # fmt: skip


class ApiError(Exception):
    def __init__(self, message: str, code: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            kind = shorten(repr(part.get("type") if isinstance(part, dict) else part), 40)
            raise ValueError(f"only text parts are supported, and this has one of type {kind}")
    return "".join(part["text"] for part in content)


class Function(BaseModel):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: Json | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function

    def as_schema(self) -> Json:
        """The tool as chat templates take one, most of which read its `properties`."""
        parameters = self.function.parameters or {"type": "object"}
        function = {"name": self.function.name, "description": self.function.description or ""}
        parameters = parameters | {"properties": parameters.get("properties", {})}
        return {"type": "function", "function": function | {"parameters": parameters}}


class _Called(BaseModel):
    name: str
    arguments: Annotated[pydantic.Json[Json], BeforeValidator(lambda text: text or "{}")]


class ToolCall(BaseModel):
    id: str = ""
    function: _Called


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text)] = ""
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: Annotated[str, BeforeValidator(_text)] = ""


class _JsonSchema(BaseModel):
    rules: Json = Field({}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_is_valid(self) -> Self:
        try:
            jsonschema.Draft202012Validator.check_schema(self.rules or {})
        except (jsonschema.SchemaError, RecursionError) as error:
            raise ValueError(f"its schema is not valid: {shorten(str(error).splitlines()[0], 200)}") from None
        return self

    @property
    def rules(self) -> Json | None:
        """The schema that a reply must fit. None: any text."""
        if self.type == "text":
            return None
        return {"type": "object"} | (self.json_schema.rules if self.json_schema else {})


class _StreamOptions(BaseModel):
    include_usage: bool | None = False


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=_MOST_MESSAGES)]
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]],
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
        Field(max_length=_MOST_STOPS),
    ] = []
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = pydantic.TypeAdapter(Json).validate_json(body).items()
            ignored = _IGNORED - cls.model_fields.keys()
            return cls.model_validate({k: v for k, v in given if k not in ignored and v not in (None, _NEUTRAL.get(k))})
        except pydantic.ValidationError as errors:
            error = errors.errors()[0]
        param = shorten(".".join(map(str, error["loc"])), 100)
        if error["type"] == "extra_forbidden":
            raise ApiError(
                f"`{param}` is not supported by this endpoint. Leave it out.", "unsupported_parameter", param
            )
        problem = error["msg"].removeprefix("Value error, ")
        raise ApiError(
            f"{f'`{param}`' if param else 'The body'} is not valid: {problem}.", "invalid_value", param or None
        )

    @property
    def named_tool(self) -> str | None:
        return self.tool_choice.function.name if isinstance(self.tool_choice, Tool) else None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def turns(self) -> list[Json]:
        """The messages as chat templates take them. A tool's result has its tool's name, and no call has an id."""
        names: dict[str | None, str] = {}
        turns = []
        for i, message in enumerate(self.messages):
            turn: Json = {"role": message.role.replace("developer", "system"), "content": message.content}
            if message.role == "assistant" and (calls := message.tool_calls):
                names |= {call.id: call.function.name for call in calls}
                turn["tool_calls"] = [{"type": "function", "function": dict(call.function)} for call in calls]
            elif message.role == "tool":
                if message.tool_call_id not in names:
                    param = f"messages.{i}.tool_call_id"
                    raise ApiError(f"`{param}` answers no call in an earlier message.", "invalid_value", param)
                turn["name"] = names[message.tool_call_id]
            turns.append(turn)
        return turns


class ServedRequest(ChatRequest):
    """A request to a finished run, which may say how tokens are drawn."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None

    def sampling(self, defaults: SamplingParams) -> SamplingParams:
        params = replace(
            defaults, **self.model_dump(include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True)
        )
        is_greedy = min(params.temperature, params.top_p) < _NEARLY_ZERO  # which would overflow, or leave no token
        return replace(defaults, temperature=0.0) if is_greedy else replace(params, top_k=max(params.top_k, 0))


class Reply(NamedTuple):
    turn: Json
    """As `ChatRequest.turns` would give it."""
    is_finished: bool
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning: str = ""


def completion_of(reply: Reply) -> Json:
    functions = [call["function"] for call in reply.turn.get("tool_calls", [])]
    message: Json = {"role": "assistant", "content": reply.turn["content"] or (None if functions else "")}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if functions:
        message["tool_calls"] = [
            {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": each["name"], "arguments": json.dumps(each["arguments"], ensure_ascii=False)},
            }
            for each in functions
        ]
    reason = "tool_calls" if functions else "stop" if reply.is_finished else "length"
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def events_of(completion: Json, with_usage: bool) -> Iterator[str]:
    """A finished completion as the server-sent events of a stream."""
    (choice,) = completion["choices"]
    delta, head = dict(choice["message"]), completion | {"object": "chat.completion.chunk", "usage": None}
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls)]
    steps = [(delta, None), ({}, choice["finish_reason"])]
    chunks = [head | {"choices": [{"index": 0, "delta": part, "finish_reason": reason}]} for part, reason in steps]
    for chunk in chunks + [head | {"choices": [], "usage": completion["usage"]}] * with_usage:
        yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"
