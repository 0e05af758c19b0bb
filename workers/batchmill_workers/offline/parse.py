"""Finishes a generation that comes as text, in which a token is known only by its spelling."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from batchmill.protocol import ChatRequest, InvalidInput, Refusal, excerpt, parse_request, parse_row
from batchmill_workers.finish import finish
from batchmill_workers.model import Model
from batchmill_workers.prompt import check_structure, render
from batchmill_workers.respond import message_of

_PROMPTS = ("messages", "prompt", "prompt_token_ids", "input_ids")
_ANY_QUESTION = {"messages": [{"role": "user", "content": "Hello"}]}


class Line(Struct, frozen=True):
    model: Annotated[str, Meta(min_length=1)]
    raw: str
    request: dict[str, Any] | None = None
    ended_by: Literal["eos", "stop", "length", "context", "repetition"] = "eos"


def finish_line(text: bytes, load: Callable[[str], Model]) -> dict[str, Any]:
    """One line of `batchmill parse`. Raises `InvalidInput`, or what `load` raises."""
    try:
        line = msgspec.convert(json.loads(text), Line)
    except msgspec.ValidationError as error:
        raise InvalidInput(excerpt(str(error), 500)) from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"not valid JSON: {error}") from None
    model = load(line.model)
    try:
        request, reasoning_open = _as_run(model, line.request or {})
    except Refusal as refusal:
        raise InvalidInput(str(refusal)) from None
    raw, ended_by = line.raw, "stop" if line.ended_by == "eos" else line.ended_by
    for token in request.stop_token_ids:
        if (spelling := model.files.spelling_of(token)) and spelling in raw:
            raw, ended_by = raw.partition(spelling)[0], "stop"
    finished = finish(model, request, raw, ended_by, reasoning_open)
    return {
        "message": message_of(model, request, finished),
        "finish_reason": finished.finish_reason,
        "flags": finished.flags,
    } | ({"mismatch": finished.mismatch} if finished.mismatch else {})


def _as_run(model: Model, fields: dict[str, Any]) -> tuple[ChatRequest, bool]:
    """Also whether its prompt ends in reasoning. Raises what `run` would, short of tokenizing."""
    has_prompt = any(fields.get(name) is not None for name in _PROMPTS)
    parsed = parse_row(json.dumps(fields if has_prompt else fields | _ANY_QUESTION), {})
    assert parsed
    if parsed.refusal:
        raise parsed.refusal
    request = parse_request(json.loads(parsed.body))
    check_structure(request)
    if request.prompt_token_ids and request.callable_tools and (why := model.why_no_calls()):
        raise Refusal(f"`tools`: {why}")
    if not request.messages or (model.template is None and not has_prompt and not request.tools):
        return request, False
    try:
        return request, render(model, request)[1].reasoning_open
    except RecursionError:
        raise Refusal("the request is nested too deeply") from None
