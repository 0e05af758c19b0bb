"""Past messages as SDKs save them, with keys and parts that OpenAI's requests lack."""

from typing import Any

from batchmill.protocol.requests.bad_fields import unsupported
from batchmill.protocol.requests.messages import Message

_FIELDS = frozenset(Message.__struct_fields__)
# Notes on the response that a message came from, and cache hints. They are no part of a prompt.
_IGNORED = ("cache_control", "extra_content", "provider_specific_fields")
# Where LiteLLM, OpenRouter and Ollama keep the reasoning.
_THOUGHTS = ("thinking_blocks", "reasoning_details", "thinking")
# The key that holds a part's text, by the part's type.
_TEXT_PARTS = {"refusal": "refusal", "input_text": "text", "output_text": "text"}


def plain_history(messages: list[Any]) -> list[Any]:
    """A message that is valid as it stands is not changed."""
    return [
        _with_plain_parts(_with_known_keys(_with_tools(messages, index), index))
        if isinstance(each, dict) and not _is_text(each)
        else each
        for index, each in enumerate(messages)
    ]


def _is_text(message: dict[str, Any]) -> bool:
    """Most messages are, and no step below would change them."""
    is_bare = len(message) == 2 and isinstance(message.get("content"), str)
    return is_bare and message.get("role", "function") != "function"


def _with_tools(messages: list[Any], index: int) -> dict[str, Any]:
    """OpenAI's older `function_call`, and the message that answers it, have no ids."""
    message: dict[str, Any] = messages[index]
    if message.get("role") == "function":
        match messages[index - 1]:
            case {"tool_calls": [{"id": str() as id}, *_]}:  # as in our own results
                return message | {"role": "tool", "tool_call_id": id}
        return message | {"role": "tool", "tool_call_id": f"call_{index - 1}"}
    if not (call := message.get("function_call")):
        return message
    calls = message.get("tool_calls") or [{"id": f"call_{index}", "function": call}]
    return {key: v for key, v in message.items() if key != "function_call"} | {"tool_calls": calls}


def _with_known_keys(message: dict[str, Any], index: int) -> dict[str, Any]:
    if message.keys() <= _FIELDS:
        return message
    kept = dict(message)
    for name, value in message.items():
        if name in _FIELDS or value is None:
            continue
        if name in _IGNORED or value in ([], {}) or (name == "prefix" and value is False):
            del kept[name]
        elif name in _THOUGHTS:
            del kept[name]
            if not (kept.get("reasoning") or kept.get("reasoning_content")):  # or else a copy
                kept["reasoning"] = _thought(value, f"messages[{index}].{name}")
    return kept


def _thought(blocks: Any, at: str) -> str:
    if isinstance(blocks, str):
        return blocks
    texts = []
    for block in blocks if isinstance(blocks, list) else [blocks]:
        keys = ("thinking", "text", "summary") if isinstance(block, dict) else ()
        found = [block[key] for key in keys if isinstance(block.get(key), str)]
        if not found:
            raise unsupported(at, "only reasoning that is plain text can be shown to a model")
        texts.append(found[0])
    return "\n".join(texts)


def _with_plain_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    if not isinstance(content, list) or (parts := list(map(_plain_part, content))) == content:
        return message
    return message | {"content": parts[0]["text"] if len(parts) == 1 else parts}


def _plain_part(part: Any) -> Any:
    if isinstance(part, dict) and isinstance(kind := part.get("type"), str) and kind in _TEXT_PARTS:
        return {"type": "text", "text": part.get(_TEXT_PARTS[kind])}
    return part
