"""The grammar for a row's turn: room for reasoning, and then its calls or its structured answer."""

import json
from typing import Any

import msgspec

from batchmill.errors import Refusal
from batchmill.request import ChatRequest, StructuredOutputs
from batchmill_workers import formats
from batchmill_workers.finish import FORCED
from batchmill_workers.formats import Format
from batchmill_workers.markers import CHANNEL, END, MESSAGE, START
from batchmill_workers.model import Model
from batchmill_workers.prompt import Opening
from batchmill_workers.schemas import check_schema


def structure_for(model: Model, request: ChatRequest, opening: Opening) -> dict[str, Any] | None:
    """The engine's `structured_outputs` for a row, or None if it may write anything."""
    wanted, tools = request.structure, request.callable_tools
    param = "structured_outputs" if request.structured_outputs else "response_format"
    if wanted and wanted.json is not None:
        check_schema(wanted.json, param)
    for number, tool in enumerate(request.tools):
        if tool.function.parameters:
            check_schema(tool.function.parameters, f"tools[{number}].function.parameters")
    if tools and model.tool_format is None:
        raise Refusal(f"`tools`: {model.why_no_tools()}", param="tools")
    if wanted is None and not request.must_call:
        return None

    may_reason = model.profile.reasoning and (opening.reasoning_open or not opening.begun)
    if wanted and not tools and not may_reason:
        return {
            key: v for key, v in msgspec.structs.asdict(wanted).items() if v not in (None, False)
        }
    choices = []
    if tools and model.tool_format:
        several = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        choices.append(model.tool_format.grammar(tools, several) or FORCED.grammar(tools, several))
    if wanted and not request.must_call:
        answer = _answer(wanted)
        choices.append(
            formats.series(_header(model, "final"), answer) if model.profile.channels else answer
        )
    turn = formats.either(*choices)
    if may_reason:
        turn = formats.series(_reasoning(model, opening.reasoning_open), turn)
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": turn})}


def _answer(wanted: StructuredOutputs) -> Format:
    if wanted.regex:
        return {"type": "regex", "pattern": wanted.regex}
    if wanted.choice:
        return formats.either(*map(formats.text, wanted.choice))
    if wanted.grammar:
        return {"type": "grammar", "grammar": wanted.grammar}
    if wanted.structural_tag:
        return _own_format(wanted.structural_tag)
    schema = json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json
    return formats.json_of({"type": "object"} if schema is None else schema)


def _own_format(tag: str) -> Format:
    try:
        return dict(json.loads(tag)["format"])
    except (ValueError, LookupError, TypeError):
        message = "`structured_outputs.structural_tag` must be JSON with a `format` object"
        raise Refusal(message, param="structured_outputs") from None


def _reasoning(model: Model, already_open: bool) -> Format:
    pair = model.profile.reasoning
    assert pair is not None and pair.close is not None
    if model.profile.channels:
        start = _header(model, "analysis")
        ending = formats.until(END, model.token_ids.get(END))
        rest = formats.series(ending, _token(model, START), formats.text("assistant"))
    else:
        start = formats.series(formats.NEWLINES, formats.token(pair.open, pair.open_id))
        rest = formats.series(formats.until(pair.close, pair.close_id), formats.NEWLINES)
    return rest if already_open else formats.optional(formats.series(start, rest))


def _header(model: Model, channel: str) -> Format:
    return formats.series(_token(model, CHANNEL), formats.text(channel), _token(model, MESSAGE))


def _token(model: Model, spelling: str) -> Format:
    return formats.token(spelling, model.token_ids.get(spelling))
