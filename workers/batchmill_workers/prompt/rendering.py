"""Renders a request's conversation afresh from the chat template. Users' text stays text."""

import contextlib
import json
import re
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.protocol import ChatRequest, Refusal, Tool, excerpt
from batchmill_workers.limits import Budget, OverBudget
from batchmill_workers.model import Model
from batchmill_workers.profile import ChatTemplate, TemplateRefused, Turn, in_parts, opens_reasoning
from batchmill_workers.prompt.history import turns_of
from batchmill_workers.prompt.instruction import instruction_for
from batchmill_workers.prompt.tool_description import description_of
from batchmill_workers.text import MESSAGE, unescape

RENDER_SECONDS = 10.0  # some templates go through all the messages for each message
MAX_SPELLINGS = 1 << 18  # of special tokens in a row's text; escaping makes each far longer

_RESERVED = ("messages", "tools", "add_generation_prompt", "chat_template")
_HERE = secrets.token_hex(16)  # marks the point from which a final message is continued
_ENDING = 200


class TurnStart(Struct, frozen=True):
    """How the assistant's turn stands at the end of a prompt."""

    reasoning_open: bool = False
    begun: bool = False  # whether it is past the point at which reasoning could start


def render(model: Model, request: ChatRequest) -> tuple[str, TurnStart]:
    """The prompt's text, with whatever must not become a token escaped."""
    if request.tools or any(message.tool_calls for message in request.messages):
        _ = model.tool_format  # finding it may import vLLM, which is not this row's cost
    try:
        return Budget(RENDER_SECONDS).run(lambda: _render(model, request))
    except OverBudget:
        raise Refusal(
            f"the chat template takes more than {RENDER_SECONDS:g} s of CPU time on this row;"
            " send fewer `messages` or `tools`",
            param="messages",
        ) from None


def template_of(model: Model) -> ChatTemplate:
    if model.template is None:
        raise Refusal(
            "the model has no chat template, so it cannot take `messages`;"
            " send `prompt` for a text completion, or set `profile.chat_template`",
            param="messages",
        )
    return model.template


def _render(model: Model, request: ChatRequest) -> tuple[str, TurnStart]:
    template = template_of(model)
    offered = [] if model.answers_for_call(request) else request.tools
    needs_format = request.callable_tools or model.dialect.tools_in is None
    if offered and needs_format and (why := model.why_no_tools()):
        message = f"`tools`: {why}; or force the call of one function with `tool_choice`"
        raise Refusal(message, param="tools", code="unsupported_parameter")
    _check_spellings(model, request)
    variables = _variables(model, template, request)
    turns = turns_of(model, template, request)
    if request.continue_final_message:
        turns[-1]["content"] = (turns[-1]["content"] or "") + _HERE
    generate = request.add_generation_prompt is not False and not request.continue_final_message

    def fill(shown: list[Turn], tools: list[dict[str, Any]] | None) -> str:
        if tools and model.dialect.tools_in != "argument":
            first = shown[0] if shown[0]["role"] == "system" else {"role": "system", "content": ""}
            shown = [_system_turn(model, first, tools), *shown[first is shown[0] :]]
        if model.dialect.parts:
            shown = [in_parts(turn) for turn in shown]
        return template.render(shown, tools, generate=generate, variables=variables)

    def whole(shown: list[Turn]) -> str:
        return _with_tools(model, offered, partial(fill, shown)) if offered else fill(shown, None)

    try:
        told = instruction_for(model, request)
        text = _instructed(model.not_for_users.escape(told), turns, whole) if told else whole(turns)
    except TemplateRefused as error:
        message = f"the chat template refuses these messages: {excerpt(unescape(str(error)), 500)}"
        raise Refusal(message, param="messages") from None
    if images := len(request.images):
        _check_shown(model, text, images)
    if not request.continue_final_message:
        return text, turn_start_of(model, text)
    text, found, _ = text.partition(_HERE)
    if not found:
        message = "`continue_final_message`: the chat template drops the last message's text"
        raise Refusal(message, param="continue_final_message")
    start = turn_start_of(model, text, _ENDING + len(turns[-1]["content"]))
    return text, TurnStart(start.reasoning_open, start.begun or bool(request.messages[-1].text))


def _instructed(told: str, turns: list[Turn], whole: Callable[[list[Turn]], str]) -> str:
    """It comes before all of the row's own text, any of which may differ from row to row."""
    has_system = turns[0]["role"] in ("system", "developer")
    opening = _after(told, turns[0]) if has_system else {"role": "system", "content": told}
    with contextlib.suppress(TemplateRefused):
        if told.strip() in (text := whole([opening, *turns[has_system:]])):
            return text
    # The template has no place for a system message.
    first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    return whole([_after(told, turn) if turn is first else turn for turn in turns])


def _after(told: str, turn: Turn) -> Turn:
    if isinstance(content := turn["content"], list):
        return turn | {"content": [{"type": "text", "text": f"{told}\n\n"}, *content]}
    return turn | {"content": "\n\n".join(filter(None, (told, content)))}


def _system_turn(model: Model, turn: Turn, tools: list[dict[str, Any]]) -> Turn:
    if model.dialect.tools_in == "system":
        return turn | {"tools": json.dumps([t["function"] for t in tools], ensure_ascii=False)}
    if model.describes_tools:
        parts = (turn["content"], description_of(model, tools))
        return turn | {"content": "\n\n".join(filter(None, parts))}
    return turn


def turn_start_of(model: Model, prompt: str, reach: int = _ENDING) -> TurnStart:
    pair = model.profile.reasoning
    if pair is None or pair.close is None:
        return TurnStart()
    ending = prompt[-reach:]
    if model.profile.channels:
        ending = ending.rpartition(pair.close)[2]
        return TurnStart(opens_reasoning(model.profile, ending), MESSAGE in ending)
    *before, ending = model.roles.pattern.split(ending)
    if not before and reach == _ENDING:
        # With no role marker to show where the user's text ends, only the very end counts.
        ending = ending.rstrip().removesuffix(model.profile.reasoning_label).rstrip()
        return TurnStart(
            ending.endswith(pair.open), pair.is_matched and ending.endswith(pair.close)
        )
    # A closing delimiter that ends other things too may be that of the user's turn.
    closed = pair.close in ending and (pair.is_matched or pair.open in ending)
    return TurnStart(opens_reasoning(model.profile, ending), closed)


def _check_spellings(model: Model, request: ChatRequest) -> None:
    try:
        texts = (request.messages, request.tools, request.chat_template_kwargs)
        given = msgspec.json.encode((*texts, request.shows_schema and request.structure))
    except UnicodeEncodeError:
        return  # only `parse` takes a lone surrogate, and it never tokenizes
    if len(given) > MAX_SPELLINGS and model.not_for_users.more_than(MAX_SPELLINGS, given.decode()):
        message = f"the row's text spells special tokens more than {MAX_SPELLINGS:,} times"
        raise Refusal(message, param="messages", code="context_length_exceeded")


def _check_shown(model: Model, text: str, images: int) -> None:
    wanted = model.image_tokens
    if not wanted or any(text.count(token) < each * images for token, each in wanted.items()):
        raise Refusal(
            "the chat template drops an image_url of these messages; change the messages,"
            " or set `profile.chat_template` to one that writes a token for each image part",
            param="messages",
        )


def _with_tools(
    model: Model, tools: list[Tool], fill: Callable[[list[dict[str, Any]] | None], str]
) -> str:
    offered = model.not_for_users.escape_within(msgspec.to_builtins(tools))
    try:
        text = fill(offered)
    except TemplateRefused:
        # Some templates need what OpenAI's API leaves optional.
        for tool in offered:
            function = tool["function"] = {"description": "", "parameters": {}} | tool["function"]
            function["parameters"] = {"type": "object", "properties": {}} | function["parameters"]
        text = fill(offered)
    with contextlib.suppress(TemplateRefused):
        if text == fill(None):
            raise Refusal(
                "`tools`: the chat template drops them for these messages;"
                " change the messages, or set `profile.chat_template`",
                param="tools",
            )
    return text


def _variables(model: Model, template: ChatTemplate, request: ChatRequest) -> dict[str, Any]:
    variables = dict(request.chat_template_kwargs)
    for name in variables:
        if name in _RESERVED or name in template.tokens:
            message = f"`chat_template_kwargs` cannot set `{name}`"
            raise Refusal(message, param="chat_template_kwargs")
    if effort := request.reasoning_effort:
        if "reasoning_effort" in template.variables:
            variables["reasoning_effort"] = effort
        elif not model.thinking_switches:
            switches = [name for name in template.variables if re.search("think|reason", name)]
            hint = f"; `chat_template_kwargs` can set `{min(switches)}`" if switches else ""
            message = f"`reasoning_effort` is not supported by this model's chat template{hint}"
            raise Refusal(message, param="reasoning_effort", code="unsupported_parameter")
        if variables.keys().isdisjoint(model.thinking_switches):
            variables |= dict.fromkeys(model.thinking_switches, effort != "none")
    return dict(model.not_for_users.escape_within(variables)) if variables else variables
