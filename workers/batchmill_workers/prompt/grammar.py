"""The grammar for a row's turn: room for reasoning, and then its calls or its structured answer."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.protocol import ChatRequest, Refusal, StructuredOutputs
from batchmill_workers.engines import Format, tags
from batchmill_workers.finish import Schema, check_schemas
from batchmill_workers.model import Model
from batchmill_workers.prompt.rendering import TurnStart
from batchmill_workers.text import CHANNEL, END, MESSAGE, START
from batchmill_workers.toolcalls import FORCED_CALLS

MAX_TOOLS = 8192
MAX_GRAMMAR_CHOICES = 100_000
MAX_GRAMMAR_CHARACTERS = 1 << 22
MAX_GRAMMAR_CHARACTERS_IN_ALL = 1 << 27  # the engine takes a copy for each choice


class Closing(Struct, frozen=True):
    """How a turn goes on once its thinking budget has closed its reasoning."""

    text: str  # what is written for the model after the closing delimiter
    structure: dict[str, Any] | None  # for the rest


def grammar_field(request: ChatRequest) -> str:
    """The field to blame for a row's grammar."""
    if request.must_call or not request.structure:
        return "tools"
    return _structure_field(request)


def check_structure(request: ChatRequest) -> None:
    """Refuse schemas and grammars that are malformed, or too large to work on."""
    if len(request.tools) > MAX_TOOLS:
        raise Refusal(f"`tools` has more than {MAX_TOOLS:,} functions", param="tools")
    wanted, param = request.structure, _structure_field(request)
    schemas: dict[str, Schema] = {param: wanted.json} if wanted and wanted.json is not None else {}
    for number, tool in enumerate(request.tools):
        if tool.function.parameters:
            schemas[f"tools[{number}].function.parameters"] = tool.function.parameters
    check_schemas(schemas)
    if wanted and wanted.json is None:
        _check_size(len(msgspec.json.encode(wanted).decode()), 1, param)
    if wanted and wanted.choice and len(wanted.choice) > MAX_GRAMMAR_CHOICES:
        raise Refusal(f"`{param}.choice` has more than {MAX_GRAMMAR_CHOICES:,} texts", param=param)
    if wanted and wanted.structural_tag:
        _tag_in(wanted.structural_tag)


def structure_for(model: Model, request: ChatRequest, start: TurnStart) -> dict[str, Any] | None:
    """The engine's `structured_outputs` for a row, or None if it may write anything."""
    if structure := _structure(model, request, start):
        (grammar,) = structure.values()
        size = len(grammar if isinstance(grammar, str) else msgspec.json.encode(grammar))
        _check_size(size, request.n, grammar_field(request))
    return structure


def closing_for(model: Model, request: ChatRequest, start: TurnStart) -> Closing | None:
    """None if the row has no budget, or no reasoning to spend one on."""
    if request.thinking_token_budget < 0 or not may_reason(model, start):
        return None
    turn = _turn(model, request) if _needs_grammar(model, request) else None
    if not model.profile.channels:
        rest = turn and tags.series(tags.NEWLINES, *_before_answer(model), turn)
        return Closing("", tags.structural_tag(rest) if rest else None)
    if turn:
        return Closing(f"{START}assistant", tags.structural_tag(turn))
    return Closing(f"{START}assistant{CHANNEL}final{MESSAGE}", None)


def _before_answer(model: Model) -> list[Format]:
    """Room for the markup that the model is used to writing after its reasoning."""
    wrapping = model.profile.wrapping
    usual = [*wrapping.starts, *wrapping.joints] if wrapping.starts else []
    return [tags.optional(tags.either(*map(tags.text, dict.fromkeys(usual))))] if usual else []


def may_reason(model: Model, start: TurnStart) -> bool:
    return bool(model.profile.reasoning) and (start.reasoning_open or not start.begun)


def _needs_grammar(model: Model, request: ChatRequest) -> bool:
    if request.structure or request.must_call:
        return True
    # A free choice of tools needs one only to keep a promise about the calls, or to keep the model
    # from choosing the channel for reasoning again after its budget.
    tools, rethinks = request.callable_tools, model.profile.channels
    return bool(tools) and (
        not request.parallel_tool_calls
        or any(tool.strict for tool in tools)
        or (rethinks and request.thinking_token_budget >= 0)
    )


def _structure_field(request: ChatRequest) -> str:
    return "structured_outputs" if request.structured_outputs else "response_format"


def _check_size(size: int, n: int, param: str) -> None:
    limit = min(MAX_GRAMMAR_CHARACTERS, MAX_GRAMMAR_CHARACTERS_IN_ALL // n)
    if size > limit:
        beside = f" with an `n` of {n}" if limit < MAX_GRAMMAR_CHARACTERS else ""
        message = f"the grammar for `{param}` has {size:,} characters, and{beside} the limit is"
        raise Refusal(f"{message} {limit:,}", param=param)


def _structure(model: Model, request: ChatRequest, start: TurnStart) -> dict[str, Any] | None:
    if not _needs_grammar(model, request):
        return None
    wanted, tools = request.structure, request.callable_tools
    reasons = may_reason(model, start)
    if wanted and not tools and not reasons:
        fields = msgspec.structs.asdict(wanted)
        return {key: value for key, value in fields.items() if value not in (None, False)}
    turn = _turn(model, request)
    if turn and reasons:
        turn = tags.series(_reasoning(model, start.reasoning_open), turn)
    return tags.structural_tag(turn) if turn else None


def _turn(model: Model, request: ChatRequest) -> Format | None:
    """What follows the reasoning."""
    wanted, tools = request.structure, request.callable_tools
    final = [tags.text(f"{CHANNEL}final{MESSAGE}")] if model.profile.channels else []
    answer = tags.series(*final, _answer(wanted)) if wanted else None
    if not tools or (tool_format := model.tool_format_for(request)) is None:
        return answer
    several = request.parallel_tool_calls and isinstance(request.tool_choice, str)
    calls = tool_format.grammar(tools, several)
    if calls and model.answers_for_call(request):
        return tags.series(*final, calls)
    if request.must_call:
        return calls or FORCED_CALLS.grammar(tools, several)
    if answer:
        return tags.either(calls or FORCED_CALLS.grammar(tools, several), answer)
    if calls and final:
        return tags.either(calls, tags.series(*final, tags.text_without(CHANNEL)))
    pair = model.profile.tool_call
    if calls and pair and model.profile.evidence["tool_call"] != "vocabulary":
        return tags.series(tags.text_without(pair.open), tags.optional(calls))
    return None  # nothing marks the start of a call for certain, so calls are only checked


def _answer(wanted: StructuredOutputs) -> Format:
    if wanted.regex:
        return {"type": "regex", "pattern": wanted.regex}
    if wanted.choice:
        return tags.either(*map(tags.text, wanted.choice))
    if wanted.grammar:
        return {"type": "grammar", "grammar": wanted.grammar}
    if wanted.structural_tag:
        return _own_format(wanted.structural_tag)
    schema = json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json
    return tags.json_of({"type": "object"} if schema is None else schema)


def _own_format(tag: str) -> Format:
    if not isinstance(found := _tag_in(tag).get("format"), dict):
        raise _bad_tag("must be JSON with a `format` object")
    return found


def _tag_in(text: str) -> dict[str, Any]:
    try:
        tag = json.loads(text)
        json.dumps(tag, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise _bad_tag("holds a lone surrogate, which is not text") from None
    except ValueError:
        tag = None
    if not isinstance(tag, dict):
        raise _bad_tag("must be JSON with a `format` object")
    return tag


def _bad_tag(problem: str) -> Refusal:
    return Refusal(f"`structured_outputs.structural_tag` {problem}", param="structured_outputs")


def _reasoning(model: Model, already_open: bool) -> Format:
    pair = model.profile.reasoning
    assert pair is not None and pair.close is not None
    if model.profile.channels:
        start, gap = tags.text(pair.open), tags.text(f"{START}assistant")
        thought = tags.text_without(END, START, CHANNEL, MESSAGE)
    else:
        start = tags.series(tags.NEWLINES if pair.is_matched else tags.SPACE, tags.text(pair.open))
        gap = tags.series(tags.NEWLINES, *_before_answer(model))
        thought = tags.text_without(pair.close)
    rest = tags.series(thought, tags.text(pair.close), gap)
    return rest if already_open else tags.optional(tags.series(start, rest))
