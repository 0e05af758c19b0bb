"""Finishes a generation that comes as text, in which a token is known only by its spelling."""

import contextlib
import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, structs

from batchmill.protocol import ChatRequest, InvalidInput, Message, Refusal, excerpt, parse_request
from batchmill_workers.finish import finish
from batchmill_workers.model import Model
from batchmill_workers.prompt import render
from batchmill_workers.respond import message_of

# The rest of a request has had its effect by the time that there is text.
_RELEVANT = (
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "sanitize",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "structured_outputs",
    "chat_template_kwargs",
    "reasoning_effort",
)
_OF_PROMPT = ("messages", "add_generation_prompt", "continue_final_message")
_ANY_QUESTION = [Message("user", "Hello")]


class Line(Struct, frozen=True):
    model: Annotated[str, Meta(min_length=1)]
    raw: str
    request: dict[str, Any] | None = None
    ended_by: Literal["eos", "stop", "length", "context", "repetition"] = "eos"


def finish_line(text: bytes, load: Callable[[str], Model]) -> dict[str, Any]:
    """One line of `batchmill parse`. Raises `InvalidInput`, or what `load` raises."""
    try:
        line = msgspec.convert(json.loads(text), Line)
        given = {key: value for key, value in (line.request or {}).items() if value is not None}
        fields = {key: given[key] for key in _RELEVANT if key in given}
        request = msgspec.convert(fields, ChatRequest)
    except msgspec.ValidationError as error:
        raise InvalidInput(excerpt(str(error), 500)) from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"not valid JSON: {error}") from None
    model = load(line.model)

    request = structs.replace(request, messages=_ANY_QUESTION)
    with contextlib.suppress(Refusal):
        asked = parse_request({key: given.get(key) for key in _OF_PROMPT})
        request = structs.replace(request, **{key: getattr(asked, key) for key in _OF_PROMPT})
    raw, ended_by = line.raw, "stop" if line.ended_by == "eos" else line.ended_by
    for token in request.stop_token_ids:
        if (spelling := model.files.spelling_of(token)) and spelling in raw:
            raw, ended_by = raw.partition(spelling)[0], "stop"
    finished = finish(model, request, raw, ended_by, _starts_open(model, request))
    return {
        "message": message_of(model, request, finished),
        "finish_reason": finished.finish_reason,
        "flags": finished.flags,
    }


def _starts_open(model: Model, request: ChatRequest) -> bool:
    if model.profile.reasoning is None:
        return False
    # Another engine may have run a request of which this template refuses a part.
    without_tools = structs.replace(request, tools=[])
    without_effort = structs.replace(request, reasoning_effort=None)
    without_both = structs.replace(without_effort, tools=[])
    plain = ChatRequest(messages=_ANY_QUESTION, chat_template_kwargs=request.chat_template_kwargs)
    for attempt in (request, without_tools, without_effort, without_both, plain):
        with contextlib.suppress(Refusal, RecursionError):
            return render(model, attempt)[1].reasoning_open
    return False
