"""Lists and objects that a table holds as JSON text, as is usual where their shapes vary."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from batchmill.protocol.errors import Refusal
from batchmill.protocol.requests.json_text import decode_with_gaps
from batchmill.protocol.requests.limits import check_json
from batchmill.protocol.requests.providers import WRAPPERS

# Text that looks like JSON can mean nothing else in these.
_NEVER_JSON_AS_TEXT = frozenset(
    {
        *("bad_words", "body", "chat_template_kwargs", "logit_bias", "messages"),
        *("prompt_token_ids", "response_format", "stop_token_ids", "structured_outputs"),
        *("tool_choice", "tools", *WRAPPERS),
        *("allowed_token_ids", "draft_input_ids", "draft_logits", "embedding_bias", "extra_body"),
        *("function_call", "functions", "guided_choice", "guided_decoding", "input_ids"),
        *("prompt_embedding_table", "top_p_reset_ids"),
    }
)
_LOOKS_LIKE_JSON = re.compile(rb'"(?:(?: |\\[nrt])*+[\[{]|null"|")')
_LIST_OF_TEXT = re.compile(rb'"\[(?:(?: |\\[nrt])*+\\"|\]")|"null"')
_whole = msgspec.json.Decoder(Raw).decode


def with_text_columns_read(fields: dict[str, Raw]) -> dict[str, Raw]:
    names = [n for n in fields if n in _NEVER_JSON_AS_TEXT and _LOOKS_LIKE_JSON.match(fields[n])]
    if not names:
        return fields
    # These two may really be text, so they are JSON only in a row that has other such columns.
    if "stop" in fields and _LIST_OF_TEXT.match(fields["stop"]):
        names.append("stop")
    if bytes(fields.get("metadata", b"")).startswith((b'"{\\"', b'"{}"', b'"null"')):
        names.append("metadata")
    texts = [msgspec.json.decode(fields[name]) for name in names]
    return fields | dict(zip(names, _checked(texts, names), strict=True))


def read_nested_texts(body: dict[str, Any]) -> None:
    """A tool's or an answer's schema, and a message's calls, may be JSON text of their own."""
    if not (found := list(_nested_texts(body))):
        return
    texts = _checked([holder[key] for _, holder, key in found], [f"{at}.{k}" for at, _, k in found])
    for (_, holder, key), text in zip(found, texts, strict=True):
        holder[key] = msgspec.json.decode(text)
    check_json(msgspec.json.encode(body).decode())


def _nested_texts(body: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each as the place of the object that holds it, that object, and its key."""
    tools, messages = body.get("tools"), body.get("messages")
    for index, tool in enumerate(tools if isinstance(tools, list) else ()):
        match tool:
            case {"function": {"parameters": str()} as function}:
                yield f"tools[{index}].function", function, "parameters"
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict) and isinstance(message.get("tool_calls"), str):
            yield f"messages[{index}]", message, "tool_calls"
    match body.get("response_format"):
        case {"json_schema": {"schema": str()} as wanted}:
            yield "response_format.json_schema", wanted, "schema"


def _checked(texts: Sequence[str], names: Sequence[str]) -> list[Raw]:
    check_json(",".join(texts))  # the limits hold for all of them together
    found = []
    for name, text in zip(names, texts, strict=True):
        try:
            found.append(decode_with_gaps(_whole, text or "null")[0])
        except msgspec.DecodeError as error:
            raise Refusal(
                f"`{name}` is text that is not JSON: {error}; write it with json.dumps, not str",
                param=name,
            ) from None
    return found
