"""A chat's result as the object of OpenAI's Responses API."""

from typing import Any

import msgspec
from msgspec.structs import asdict

from batchmill.protocol.requests.messages import NamedTool
from batchmill.protocol.requests.request import ChatRequest


def echo_of(request: ChatRequest) -> bytes:
    """The fields that a response repeats from its request, as JSON."""
    assert request.return_response
    choice, wanted = request.tool_choice, request.response_format
    form: dict[str, Any] = {"type": wanted.type if wanted else "text"}
    if wanted and wanted.json_schema:
        given = {n: value for n, value in asdict(wanted.json_schema).items() if value is not None}
        form |= {"name": "answer"} | given
    echo = {
        "instructions": request.return_response.instructions,
        "max_output_tokens": request.token_limit,
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning": {"effort": request.reasoning_effort, "summary": None},
        "temperature": request.temperature,
        "text": {"format": form},
        "tool_choice": {"type": "function", "name": choice.function.name}
        if isinstance(choice, NamedTool)
        else choice,
        "tools": [{"type": "function", **asdict(tool.function)} for tool in request.tools],
        "top_p": request.top_p,
    }
    return msgspec.json.encode(echo)


def begun_response(chat: dict[str, Any], echo: bytes, metadata: Any) -> dict[str, Any]:
    """With no output yet. Of the chat, it needs only `id`, `created` and `model`."""
    is_texts = isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())
    return {
        "id": f"resp_{chat['id'].rpartition('-')[2]}",
        "object": "response",
        "created_at": chat["created"],
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "model": chat["model"],
        "output": [],
        **msgspec.json.decode(echo),
        "metadata": metadata if is_texts else {},
    }


def response_of(chat: dict[str, Any], echo: bytes, metadata: Any) -> dict[str, Any]:
    (choice,), usage, response = (
        chat["choices"],
        chat["usage"],
        begun_response(chat, echo, metadata),
    )
    status = "incomplete" if choice["finish_reason"] == "length" else "completed"
    response |= {
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": _items(choice, response["id"], status),
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        },
    }
    # What our own request fields have added.
    said = {"id", "object", "created", "choices", "index", "message", "finish_reason", "logprobs"}
    return response | {n: v for n, v in (chat | choice).items() if n not in {*said, *response}}


def reasoning_item(response_id: str, text: str) -> dict[str, Any]:
    about = {"id": _item_id("rs", response_id), "type": "reasoning"}
    return about | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}


def message_item(response_id: str, text: str, logprobs: list[Any], status: str) -> dict[str, Any]:
    about = {"id": _item_id("msg", response_id), "type": "message", "role": "assistant"}
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
    return about | {"status": status, "content": [part]}


def _item_id(kind: str, response_id: str) -> str:
    return kind + response_id.removeprefix("resp")


def _items(choice: dict[str, Any], response_id: str, status: str) -> list[dict[str, Any]]:
    message, items = choice["message"], list[dict[str, Any]]()
    if message["reasoning"]:
        items.append(reasoning_item(response_id, message["reasoning"]))
    if message["content"] or not (items or message["tool_calls"]):
        logprobs = choice["logprobs"]["content"] if choice["logprobs"] else []
        items.append(message_item(response_id, message["content"] or "", logprobs, status))
    for number, call in enumerate(message["tool_calls"]):
        id = f"{_item_id('fc', response_id)}{number}"
        about = {"id": id, "type": "function_call", "call_id": call["id"]}
        items.append(about | call["function"] | {"status": "completed"})
    return items
