"""A Bedrock line's `modelInput`, whose form depends on the model that it was written for."""

import json
from typing import Any

import msgspec

from batchmill.protocol.requests.limits import check_json
from batchmill.protocol.requests.providers import anthropic, chat
from batchmill.protocol.requests.providers.foreign import Foreign

_OF_CONVERSE = (
    *("schemaVersion", "system", "inferenceConfig", "toolConfig", "outputConfig"),
    *("additionalModelRequestFields", "requestMetadata"),
)
_SETTINGS = {
    "maxTokens": "max_tokens",
    "maxTokenCount": "max_tokens",
    "max_new_tokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "topK": "top_k",
    "stopSequences": "stop",
}
_IGNORED = ("schemaVersion", "performanceConfig", "serviceTier")
# What Bedrock gives a Llama or Mistral prompt with no limit. A text completion's own is 16.
_PROMPT_TOKEN_LIMIT = 512


def translate(request: Foreign, kept: dict[str, Any]) -> dict[str, Any]:
    if "anthropic_version" in request:
        return anthropic.translate(request)
    if any(name in request for name in _OF_CONVERSE) or _has_untyped_blocks(request):
        return _converse(request, kept)
    if "textGenerationConfig" in request:  # Titan's. Without it, `inputText` is to be embedded.
        settings = request.child("textGenerationConfig").renamed(_SETTINGS)
        return {"messages": [{"role": "user", "content": request.need("inputText")}]} | settings
    if "prompt" in request:
        limit = request.renamed({"max_tokens": "max_tokens", "max_gen_len": "max_tokens"})
        request.allow("max_gen_len", advice="give it or `max_tokens`, not both")
        return {"max_tokens": _PROMPT_TOKEN_LIMIT} | limit | request.rest()
    if "messages" not in request:
        request.refuse_own_rest()
    return request.rest()


def _has_untyped_blocks(request: Foreign) -> bool:
    match request.peek("messages"):
        case [{"content": [dict(block), *_]}, *_]:
            return "type" not in block
    return False


def _converse(request: Foreign, kept: dict[str, Any]) -> dict[str, Any]:
    request.ignore(*_IGNORED)
    kept |= request.renamed({"requestMetadata": "requestMetadata"})
    conversation = chat.ChatBuilder()
    for block in request.children("system"):
        _add(conversation, "system", block)
    for message in request.children("messages"):
        role = message.pick("role", anthropic.ROLES)
        for block in message.children("content"):
            _add(conversation, role, block)
    body = conversation.fields() | request.renamed({"modelId": "model"})
    body |= request.child("inferenceConfig").renamed(_SETTINGS)
    more = request.child("additionalModelRequestFields")
    body |= more.renamed({"top_k": "top_k"}) | anthropic.thinking_in(more)
    body |= more.child("inferenceConfig").renamed({"topK": "top_k"})
    return body | _tools(request.child("toolConfig")) | _output(request.child("outputConfig"))


def _add(conversation: chat.ChatBuilder, role: str, block: Foreign) -> None:
    if "toolUse" in block:
        call = block.child("toolUse")
        conversation.call(role, call.need("name"), call.take("input", dict), call.need("toolUseId"))
    elif "toolResult" in block:
        result = block.child("toolResult")
        result.allow("status", "success", advice=anthropic.NO_ERROR_MARK)
        parts = [_part(each) for each in result.children("content")]
        conversation.answer(parts, result.need("toolUseId"))
    elif "reasoningContent" in block:
        reasoning = block.child("reasoningContent")
        thought = reasoning.child("reasoningText")
        reasoning.refuse_own_rest()
        thought.ignore("signature")
        conversation.think(role, thought.need("text"))
    elif block.take("cachePoint") is None:
        conversation.say(role, _part(block))


def _part(block: Foreign) -> chat.Part:
    if "image" in block:
        image = block.child("image")
        source = image.child("source")
        source.allow("s3Location", advice="an image is never fetched; send its `bytes`")
        return chat.image_part(f"image/{image.need('format')}", source.need("bytes"))
    if "json" in block:
        return chat.text_part(json.dumps(block.take("json"), ensure_ascii=False))
    if "text" not in block:
        block.refuse_own_rest()
    return chat.text_part(block.need("text"))


def _tools(config: Foreign) -> dict[str, Any]:
    tools = []
    for tool in config.children("tools"):
        tool.ignore("cachePoint")
        if "toolSpec" in tool:
            spec = tool.child("toolSpec")
            function = spec.renamed({name: name for name in ("name", "description", "strict")})
            function |= spec.child("inputSchema").renamed({"json": "parameters"})
            tools.append(chat.tool_of(function))
    found: dict[str, Any] = {"tools": tools or None}
    choice = config.child("toolChoice")
    choice.ignore("auto")
    if "tool" in choice:
        found["tool_choice"] = chat.tool_of({"name": choice.child("tool").need("name")})
    elif choice.take("any") is not None:
        found["tool_choice"] = "required"
    return found


def _output(config: Foreign) -> dict[str, Any]:
    found = config.renamed({"effort": "reasoning_effort"})
    if "textFormat" in config:
        form = config.child("textFormat")
        form.allow("type", "json_schema")
        wanted = form.child("structure").child("jsonSchema")
        check_json(text := wanted.need("schema"))
        try:
            schema = msgspec.json.decode(text)
        except msgspec.DecodeError as error:
            raise wanted.wrong("schema", f"is not JSON: {error}") from None
        about = wanted.renamed({"name": "name", "description": "description"})
        found["response_format"] = chat.schema_format(schema, **about)
    return found
