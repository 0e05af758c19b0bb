"""A request for OpenAI's Responses API. `response_object` translates its result back."""

from contextlib import closing
from typing import Any

from batchmill.protocol.errors import excerpt
from batchmill.protocol.requests import bad_fields
from batchmill.protocol.requests.providers import chat
from batchmill.protocol.requests.providers.foreign import Foreign
from batchmill.protocol.requests.request import REQUEST_NAMES

_NO_STATE = "nothing is kept between rows; put the whole conversation in `input`"
_REFUSED = {
    **dict.fromkeys(("previous_response_id", "conversation", "context_management"), _NO_STATE),
    "prompt": "no prompts are stored; use `instructions` and `input`",
    "messages": "this endpoint takes `input`",
    "max_tool_calls": "it limits hosted tools, and only functions can be offered",
}
_ROLES = {name: name for name in ("user", "assistant", "system", "developer")}
_ITEMS = {name: name for name in ("message", "function_call", "function_call_output", "reasoning")}
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "refusal": "refusal", "input_image": ""}
_FUNCTION = {name: name for name in ("name", "description", "parameters", "strict")}
_FORMATS = {name: name for name in ("text", "json_object", "json_schema")}
_LOGPROBS = "message.output_text.logprobs"
# Reasoning comes as plain text, which can be sent back as it is.
_INCLUDES = (_LOGPROBS, "reasoning.encrypted_content")


def chat_body(fields: dict[str, Any]) -> dict[str, Any]:
    """The chat request that means the same, or a `Refusal`. Our own fields stay as they are."""
    with closing(request := Foreign(fields)):
        body = _translate(request)
        own = {name: request.take(name) for name in fields if name in REQUEST_NAMES}
        request.refuse_the_rest()
    return {n: value for n, value in (*own.items(), *body.items()) if value is not None}


def _translate(request: Foreign) -> dict[str, Any]:
    request.ignore(*bad_fields.IGNORED)
    for name, advice in _REFUSED.items():
        request.allow(name, advice=advice)
    request.allow("background", False, advice="a batch's rows all run in the background")
    request.allow("truncation", "disabled", advice="use `truncate_prompt_tokens`")
    if request.peek("input") in (None, []):
        raise request.wrong("input", "is missing or empty")
    conversation, instructions = chat.ChatBuilder(), request.take("instructions", str)
    if instructions:
        conversation.say("system", chat.text_part(instructions))
    for item in request.children("input"):
        _add(conversation, item)
    body = {"messages": conversation.fields()["messages"]}
    body |= request.renamed({"max_output_tokens": "max_tokens"})
    body["return_response"] = {"instructions": instructions}
    body["tools"] = [_tool(tool) for tool in request.children("tools")] or None
    if isinstance(request.peek("tool_choice"), dict):
        choice = request.child("tool_choice")
        choice.allow("type", "function", advice="only a function can be chosen")
        body["tool_choice"] = chat.tool_of({"name": choice.need("name")})
    reasoning = request.child("reasoning")
    reasoning.ignore("summary", "generate_summary")  # the reasoning itself is returned
    reasoning.allow("context", "auto")
    reasoning.allow("mode", "standard")
    body["reasoning_effort"] = reasoning.take("effort")
    body["response_format"] = _format(request.child("text"))
    included = request.take("include", list) or []
    for name in (name for name in included if name not in _INCLUDES):
        raise request.unsupported("include", f"a result has no {excerpt(repr(name))}")
    body["logprobs"] = _LOGPROBS in included or bool(request.peek("top_logprobs")) or None
    return body


def _add(conversation: chat.ChatBuilder, item: Foreign) -> None:
    if "text" in item and "role" not in item and "type" not in item:  # `input` was a string
        conversation.say("user", chat.text_part(item.need("text")))
        return
    if item.peek("type") == "item_reference" or (
        "id" in item and "role" not in item and "type" not in item
    ):
        raise item.unsupported("id", _NO_STATE)
    kind = item.pick("type", _ITEMS, default="message")
    item.ignore("id", "status", "phase", "parsed_arguments")
    item.allow("caller", {"type": "direct"})
    if kind == "message":
        role = item.pick("role", _ROLES)
        for part in list(item.children("content")) or [Foreign({"text": ""})]:
            conversation.say(role, _part(part))
    elif kind == "function_call":
        conversation.call(
            "assistant", item.need("name"), item.take("arguments"), item.need("call_id")
        )
    elif kind == "function_call_output":
        conversation.answer([_part(each) for each in item.children("output")], item.need("call_id"))
    else:
        texts = [[_thought(part) for part in item.children(key)] for key in ("content", "summary")]
        if item.take("encrypted_content") and not any(texts):
            raise item.unsupported("encrypted_content", "only plain text can be shown to a model")
        for text in texts[0] or texts[1]:
            conversation.think("assistant", text)


def _thought(part: Foreign) -> str:
    part.ignore("type")
    return str(part.need("text"))


def _part(part: Foreign) -> chat.Part:
    part.ignore("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
    if key := part.pick("type", _TEXT_KEYS, default="input_text"):
        return chat.text_part(part.need(key))
    part.allow("file_id", advice="send the image itself as `image_url`, in base64")
    image = {"url": part.need("image_url")} | part.renamed({"detail": "detail"})
    return {"type": "image_url", "image_url": image}


def _tool(tool: Foreign) -> dict[str, Any]:
    kind = excerpt(repr(tool.peek("type")))
    tool.allow("type", "function", advice=f"it is {kind}, and only functions can be offered")
    tool.allow("allowed_callers", ["direct"])
    tool.allow("defer_loading", False)
    return chat.tool_of({"name": tool.need("name")} | tool.renamed(_FUNCTION))


def _format(text: Foreign) -> dict[str, Any] | None:
    text.allow("verbosity", "medium")
    if "format" not in text:
        return None
    form = text.child("format")
    if (kind := form.pick("type", _FORMATS)) != "json_schema":
        return {"type": kind}
    about = form.renamed({name: name for name in ("name", "description", "strict")})
    return chat.schema_format(form.need("schema", dict), **about)
