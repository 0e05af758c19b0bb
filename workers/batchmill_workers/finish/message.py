"""Turns a raw generation into a message, a finish reason and flags."""

import json
from collections.abc import Callable
from typing import Any, Literal

import structlog
from msgspec import Struct

from batchmill.protocol import FLAGS, ChatRequest, excerpt
from batchmill_workers.finish.matching import mismatch_of
from batchmill_workers.limits import Budget, OverBudget
from batchmill_workers.model import Model
from batchmill_workers.profile import THINK, Span, asks_for, find_stop, spans_of
from batchmill_workers.text import Spellings, is_looping, map_strings, sanitize, unescape
from batchmill_workers.toolcalls import (
    FORCED_CALLS,
    FORCED_START,
    Block,
    Call,
    ToolFormat,
    as_arguments,
    finite,
    repeats_a_key,
)

log = structlog.get_logger()

# For reading a row's calls and matching its output to its schemas. Longer output gets more.
FINISH_SECONDS = 2.0
CHARACTERS_PER_SECOND = 10_000  # vLLM's slower parsers read about three times as many
MAX_ID_CHARACTERS = 64
_NO_TOKENS = Spellings(())


class Finished(Struct, frozen=True):
    content: str | None
    reasoning: str | None
    calls: list[Call]
    finish_reason: Literal["stop", "length", "tool_calls"]
    flags: list[str]
    thoughts: list[Span]  # where the reasoning lies in the raw text
    mismatch: str | None = None  # the reason for the flag `schema_mismatch`


class Answer(Struct):
    """A turn without its reasoning, before it is sanitized."""

    text: str = ""
    calls: list[Call] = []
    starts_with_call: bool = False


def finishing_budget() -> Budget:
    """For all the choices of one row."""
    return Budget(FINISH_SECONDS)


def finish(
    model: Model,
    request: ChatRequest,
    text: str,
    ended_by: str,
    reasoning_open: bool,
    floor: int = 0,
    budget: Budget | None = None,
) -> Finished:
    """`text` spells out every token. No stop string ends it within `floor` characters."""
    profile, budget = model.profile, budget or finishing_budget()
    budget.left += len(text) / CHARACTERS_PER_SECOND
    cut = ended_by != "stop"
    if not request.ignore_eos and (eos := model.eos.pattern.search(text, floor)):
        text, cut = text[: eos.start()], False
    spans = spans_of(profile, request, text, reasoning_open)
    stops = [*request.stops, *profile.stop]
    included = request.stops if request.include_stop_str_in_output else ()
    if (stop := find_stop(text, spans, stops, model.unbroken, floor, included)) is not None:
        text, cut = text[:stop], False
        spans = spans_of(profile, request, text, reasoning_open)

    flags = {"truncated"} if cut else set()
    if (cut and ended_by == "repetition") or is_looping(text, cut=cut):
        flags.add("repetition")
    if cut and request.sanitize and text.endswith("\ufffd"):
        text = text.rstrip("\ufffd")  # the first bytes of a character
        flags.add("sanitized")

    def clean(piece: str) -> str:
        cleaned = sanitize(piece, removed_by(model, request)) if request.sanitize else piece
        if cleaned != piece:
            flags.add("sanitized")
        return unescape(cleaned)

    thoughts = [span for span in spans if span.kind == "reasoning"]
    if not all(span.closed for span in thoughts):
        flags.add("unclosed_reasoning")
    reasoning = clean(reasoning_of(text, spans))

    said = answer_of(model, request, text, spans, cut, flags, budget)
    content = clean(said.text)
    calls = cleaned_calls(said.calls, clean)
    ids_lost = any(call.id and not kept.id for call, kept in zip(said.calls, calls, strict=True))
    if ids_lost or any(call.lossy or repeats_a_key(call.arguments) for call in said.calls):
        flags.add("invalid_tool_call")
    if flags.isdisjoint(("invalid_tool_call", "truncated")) and _has_strays(
        model, request, said.text, spans
    ):
        flags.add("stray_markup")
    if calls:
        # Text that comes before any call keeps its start, which a stream has already sent.
        content = content.strip() if said.starts_with_call else content.rstrip()
    elif not content.strip():
        flags.add("empty")
    declared = {tool.name for tool in request.callable_tools}
    if any(c.name not in declared for c in calls) or (request.must_call and not (calls or cut)):
        flags.add("invalid_tool_call")
    mismatch = (
        _mismatch_in_calls(request, calls, budget)
        if calls
        else _mismatch_in_answer(request, content, cut, budget)
    )
    if mismatch:
        flags.add("schema_mismatch")
    return Finished(
        content if content or not (calls or thoughts) else None,
        reasoning if reasoning.strip() else None,
        calls,
        "length" if cut else "tool_calls" if calls else "stop",
        [flag for flag in FLAGS if flag in flags],
        thoughts,
        mismatch,
    )


def cleaned_calls(calls: list[Call], clean: Callable[[str], str]) -> list[Call]:
    """A call keeps the id that the model gave it, unless an earlier one has that."""
    found, taken = [], {""}
    for call in calls:
        own_id = clean(call.id or "")
        is_usable = own_id not in taken and len(own_id) <= MAX_ID_CHARACTERS
        found.append(
            Call(
                clean(call.name), map_strings(call.arguments, clean), own_id if is_usable else None
            )
        )
        taken.add(own_id)
    return found


def _has_strays(model: Model, request: ChatRequest, answer: str, spans: list[Span]) -> bool:
    """Special tokens are left to sanitizing, which has a flag of its own."""
    if request.is_completion:
        return False
    found = set(model.strays.pattern.findall(answer)) - model.special.all
    if found and spans[0].kind == "reasoning":  # then the delimiters are only spoken of
        pair = model.profile.reasoning or THINK
        found -= {pair.open, pair.close}
    if found and request.structure:  # its grammar leaves no room for a wrapper
        found -= {tag for wrapper in model.profile.wrapping.wrappers for tag in wrapper}
    if found and not request.callable_tools and (calls := model.profile.tool_call):
        found -= {calls.open, calls.close, *model.call_markers.all}  # the row wants calls as text
    return any(not asks_for(request, marker) for marker in found)


def removed_by(model: Model, request: ChatRequest) -> Spellings:
    """The special tokens that sanitizing takes out."""
    return model.special if request.skip_special_tokens else _NO_TOKENS


def reasoning_of(text: str, spans: list[Span]) -> str:
    return "\n".join(text[s.start : s.end].strip("\n") for s in spans if s.kind == "reasoning")


def answer_of(
    model: Model,
    request: ChatRequest,
    text: str,
    spans: list[Span],
    cut: bool,
    flags: set[str],
    budget: Budget,
) -> Answer:
    said = Answer()
    for span in spans:
        if span.kind == "answer":
            answer = text[span.start : span.end]
            left = _take_calls(model, request, answer, span, cut, said, flags, budget)
            if left := left if request.is_completion else _without_joints(model, request, left):
                said.text += f"\n{left}" if said.text else left
    return said


def _without_joints(model: Model, request: ChatRequest, text: str) -> str:
    """An empty call is markup only at either end of an answer. Within it, it is spoken of."""
    pair, joints = model.profile.tool_call, model.joints
    if not (pair and pair.close and pair.open in text):
        return joints.pattern.sub("", text)
    empty = tuple(j for j in joints.all if j.startswith(pair.open) and j.endswith(pair.close))
    text = joints.pattern.sub(lambda found: found[0] if found[0] in empty else "", text)
    if asks_for(request, pair.open):
        return text
    while (rest := text.rstrip()).endswith(empty):
        text = rest.rpartition(pair.open)[0]
    while (rest := text.lstrip()).startswith(empty):
        text = rest.partition(pair.close)[2]
    return text


def _take_calls(
    model: Model,
    request: ChatRequest,
    answer: str,
    span: Span,
    cut: bool,
    said: Answer,
    flags: set[str],
    budget: Budget,
) -> str:
    """Move an answer's calls to `said`, and return the text that is left."""
    tools = request.callable_tools
    if not tools or (tool_format := model.tool_format_for(request)) is None:
        if span.recipient:
            flags.add("invalid_tool_call")  # its header, which names the function, is lost
        return answer
    if span.recipient:
        arguments = None if cut and not answer.strip() else as_arguments(answer)
        name = span.recipient.removeprefix("functions.")
        blocks = [Block(0, len(answer), [] if arguments is None else [Call(name, arguments)])]
    else:
        try:
            blocks = budget.run(lambda: _blocks(tool_format, request, answer, cut))
        except OverBudget:
            log.warning("tool_calls_too_slow", parser=tool_format.name, text=excerpt(answer))
            flags.add("invalid_tool_call")
            return answer
    calls, left, at = said.calls, [], 0
    for block in blocks:
        if answer[block.start : block.end] in model.joints.all:
            continue
        too_many = not request.parallel_tool_calls and len(calls) + len(block.calls) > 1
        if too_many or not (block.calls or (cut and block.end == len(answer))):
            flags.add("invalid_tool_call")
        if block.calls and not (too_many and calls):
            said.starts_with_call |= not (
                calls
                or said.text.strip()
                or model.joints.pattern.sub("", answer[: block.start]).strip()
            )
            calls += block.calls
            left.append(answer[at : block.start])
            at = block.end
    return "".join([*left, answer[at:]])


def _blocks(tool_format: ToolFormat, request: ChatRequest, answer: str, cut: bool) -> list[Block]:
    tools = request.callable_tools
    forced = (request.must_call or request.structure) and answer.startswith(FORCED_START)
    blocks = FORCED_CALLS.read(answer, tools, cut) if forced else []
    return blocks or tool_format.read(answer, tools, cut)


def _mismatch_in_calls(request: ChatRequest, calls: list[Call], budget: Budget) -> str | None:
    schemas = {tool.name: tool.parameters or {} for tool in request.callable_tools}
    for call in calls:
        if call.name in schemas and (
            why := mismatch_of(call.arguments, schemas[call.name], budget)
        ):
            return f"in the call of {excerpt(call.name)}: {why}"
    return None


def _mismatch_in_answer(
    request: ChatRequest, content: str, cut: bool, budget: Budget
) -> str | None:
    wanted = request.structure
    if wanted and wanted.choice and content.strip() not in map(str.strip, wanted.choice):
        return "the answer was cut short" if cut else "the answer is none of the choices"
    if wanted is None or (wanted.json is None and not wanted.json_object):
        return None
    try:
        value = json.loads(
            content, parse_constant=finite, parse_float=finite, object_pairs_hook=_distinct
        )
    except (ValueError, RecursionError) as error:
        return "the answer was cut short" if cut else f"the answer is not JSON: {error}"
    return mismatch_of(value, {"type": "object"} if wanted.json is None else wanted.json, budget)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return found
