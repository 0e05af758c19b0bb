"""A `GenerateContentRequest`, as the batches of Gemini and Vertex hold it."""

import json
from typing import Any

from batchmill.protocol.requests.providers import chat
from batchmill.protocol.requests.providers.foreign import Foreign
from batchmill.protocol.requests.providers.gemini_schema import json_schema_of

_ROLES = {
    "user": "user",
    "model": "assistant",
    "assistant": "assistant",
    "system": "system",
    "function": "user",
    "tool": "user",
}
_SETTINGS = {
    "maxOutputTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "topK": "top_k",
    "candidateCount": "n",
    "stopSequences": "stop",
    "presencePenalty": "presence_penalty",
    "frequencyPenalty": "frequency_penalty",
    "seed": "seed",
    "responseLogprobs": "logprobs",
    "logprobs": "top_logprobs",
}
_MODES = {"auto": "auto", "validated": "auto", "any": "required", "none": "none"}
_ANSWERS = {"text/plain": "text", "application/json": "json", "text/x.enum": "choice"}


def translate(request: Foreign, kept: dict[str, Any]) -> dict[str, Any]:
    # Google's SDK has everything but the contents side by side, in `config`.
    is_flat = "config" in request
    config = request.child("config" if is_flat else "generationConfig")
    holder = config if is_flat else request
    kept |= holder.renamed({"labels": "labels"})
    conversation = chat.ChatBuilder()
    for content in holder.children("systemInstruction"):
        content.ignore("role")
        for part in content.children("parts") if "parts" in content else [content]:
            _add(conversation, "system", part)
    for content in request.children("contents"):
        role = content.pick("role", _ROLES, default="user")
        for part in content.children("parts") if "parts" in content else [content]:
            _add(conversation, role, part)
    for setting in holder.children("safetySettings"):
        setting.ignore("category", "method")
        setting.allow("threshold", "BLOCK_NONE", "OFF", advice="no answer is ever blocked")
    config.allow("responseModalities", ["TEXT"], ["text"], advice="only text is generated")
    body = conversation.fields() | config.renamed(_SETTINGS) | _answer(config) | _tools(holder)
    body["model"] = (request.take("model", str) or "").rpartition("models/")[2] or None
    return body | _thinking(config.child("thinkingConfig"))


def _add(conversation: chat.ChatBuilder, role: str, part: Foreign) -> None:
    is_signed = part.take("thoughtSignature") is not None
    is_thought = part.take("thought", bool)
    if "functionCall" in part:
        call = part.child("functionCall")
        conversation.call(role, call.need("name"), call.take("args", dict), call.take("id", str))
    elif "functionResponse" in part:
        result = part.child("functionResponse")
        text = json.dumps(result.take("response") or {}, ensure_ascii=False)
        conversation.answer([chat.text_part(text)], result.take("id", str), result.need("name"))
    elif "inlineData" in part:
        blob = part.child("inlineData")
        if not (media_type := blob.need("mimeType")).startswith("image/"):
            raise blob.unsupported("mimeType", "only images can be read")
        conversation.say(role, chat.image_part(media_type, blob.need("data")))
    elif "text" not in part:
        part.allow("fileData", advice="a file is never fetched; send an image as `inlineData`")
        part.refuse_own_rest()
        if not is_signed:  # a model's turn can end with a signature alone
            raise part.wrong("text", "is missing")
    elif is_thought:
        conversation.think(role, part.need("text"))
    else:
        conversation.say(role, chat.text_part(part.need("text")))


def _schema(holder: Foreign, name: str) -> Any:
    """A schema comes in Gemini's own dialect, or under a longer name as JSON Schema."""
    if name in holder:
        return json_schema_of(holder.child(name))
    return holder.take(f"{name.removesuffix('Schema')}JsonSchema", dict)


def _answer(config: Foreign) -> dict[str, Any]:
    schema = _schema(config, "responseSchema")
    kind = config.pick("responseMimeType", _ANSWERS, default="text/plain")
    if kind == "choice":
        if not (schema and schema.get("enum")):
            raise config.wrong("responseSchema", "needs an `enum` to go with text/x.enum")
        return {"structured_outputs": {"choice": schema["enum"]}}
    if schema is not None:
        return {"response_format": chat.schema_format(schema)}
    return {"response_format": {"type": "json_object"}} if kind == "json" else {}


def _tools(request: Foreign) -> dict[str, Any]:
    functions = []
    for tool in request.children("tools"):
        for declared in tool.children("functionDeclarations"):
            function = {"name": declared.need("name")}
            function |= declared.renamed({"description": "description"})
            if (parameters := _schema(declared, "parameters")) is not None:
                function["parameters"] = parameters
            functions.append(function)
    config = request.child("toolConfig").child("functionCallingConfig")
    choice = config.pick("mode", _MODES) if "mode" in config else None
    if names := config.take("allowedFunctionNames", list):
        allowed = set(map(str, names))
        functions = [function for function in functions if function["name"] in allowed]
        if allowed != {function["name"] for function in functions}:
            raise config.wrong("allowedFunctionNames", "names a function that `tools` lacks")
    return {"tools": list(map(chat.tool_of, functions)) or None, "tool_choice": choice}


def _thinking(config: Foreign) -> dict[str, Any]:
    config.ignore("includeThoughts")
    budget = config.take("thinkingBudget")
    found = {} if budget is None else chat.thinking(budget != 0)
    if budget not in (None, 0, -1):
        found["thinking_token_budget"] = budget
    return found | {"reasoning_effort": (config.take("thinkingLevel", str) or "").lower() or None}
