"""A request for Anthropic's Messages API, as its own batches, Bedrock and Vertex hold it."""

from typing import Any

from batchmill.protocol.requests.providers import chat
from batchmill.protocol.requests.providers.foreign import Foreign

_SETTINGS = {
    **{name: name for name in ("model", "max_tokens", "temperature", "top_p", "top_k")},
    "stop_sequences": "stop",
}
_TOOL = {
    "name": "name",
    "description": "description",
    "input_schema": "parameters",
    "strict": "strict",
}
# Bookkeeping, and hints on where and how fast to run.
_IGNORED = (
    *("anthropic_version", "anthropic_beta", "cache_control", "inference_geo", "metadata"),
    *("diagnostics", "service_tier", "speed", "user_profile_id", "workspace_id"),
)
_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
_THINKS = {"enabled": True, "adaptive": True, "disabled": False}
_BLOCKS = {name: name for name in ("text", "image", "thinking", "tool_use", "tool_result")}
ROLES = {name: name for name in ("user", "assistant", "system")}
NO_ERROR_MARK = "a tool's result has no mark of failure; say so in its text, and remove this"


def translate(request: Foreign) -> dict[str, Any]:
    request.ignore(*_IGNORED)
    request.allow("stream", False)
    conversation = chat.ChatBuilder()
    for block in request.children("system"):
        conversation.say("system", _part(block))
    for message in request.children("messages"):
        role = message.pick("role", ROLES)
        for block in list(message.children("content")) or [Foreign({"text": ""})]:
            _add(conversation, role, block)
    body = conversation.fields() | request.renamed(_SETTINGS) | thinking_in(request)
    body["tools"] = [_tool(tool) for tool in request.children("tools")] or None
    if "tool_choice" in request:
        choice = request.child("tool_choice")
        kind = choice.pick("type", _CHOICES)
        body["tool_choice"] = kind or chat.tool_of({"name": choice.need("name")})
        if choice.take("disable_parallel_tool_use", bool):
            body["parallel_tool_calls"] = False
    output = request.child("output_config")
    body["reasoning_effort"] = output.take("effort")
    if "format" in output or "output_format" in request:
        form = output.child("format") if "format" in output else request.child("output_format")
        form.allow("type", "json_schema")
        body["response_format"] = chat.schema_format(form.need("schema", dict))
    return body


def thinking_in(request: Foreign) -> dict[str, Any]:
    if "thinking" not in request:
        return {}
    config = request.child("thinking")
    config.ignore("display")
    budget = config.renamed({"budget_tokens": "thinking_token_budget"})
    return chat.thinking(config.pick("type", _THINKS)) | budget


def _add(conversation: chat.ChatBuilder, role: str, block: Foreign) -> None:
    kind = block.peek("type")
    if kind not in ("thinking", "tool_use", "tool_result"):
        conversation.say(role, _part(block))
        return
    block.ignore("type", "cache_control", "signature")
    if kind == "thinking":
        conversation.think(role, block.need("thinking"))
    elif kind == "tool_use":
        block.allow("caller", {"type": "direct"})
        conversation.call(role, block.need("name"), block.take("input", dict), block.need("id"))
    else:
        block.allow("is_error", False, advice=NO_ERROR_MARK)
        block.allow("status", "completed", advice=NO_ERROR_MARK)
        parts = [_part(each) for each in block.children("content")]
        conversation.answer(parts, block.need("tool_use_id"))


def _part(block: Foreign) -> chat.Part:
    block.ignore("cache_control")
    if block.pick("type", _BLOCKS, default="text") != "image":
        return chat.text_part(block.need("text"))
    source = block.child("source")
    source.allow("type", "base64", advice="an image is never fetched; send it as base64")
    return chat.image_part(source.need("media_type"), source.need("data"))


def _tool(tool: Foreign) -> dict[str, Any]:
    tool.allow("type", "custom", advice="only tools with an `input_schema` can be offered")
    tool.allow("allowed_callers", ["direct"])
    tool.allow("defer_loading", False)
    tool.ignore("cache_control", "eager_input_streaming")
    return chat.tool_of(tool.renamed(_TOOL))
