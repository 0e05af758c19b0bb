"""Writing the parts of a chat request that every provider has in some form."""

from collections import defaultdict, deque
from typing import Any

Part = dict[str, Any]


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(media_type: str, base64: str) -> Part:
    base64 = base64.replace("-", "+").replace("_", "/")  # Google's SDK writes the URL-safe kind
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{base64}"}}


def tool_of(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}


def schema_format(schema: Any, **about: Any) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **about}}


def thinking(is_on: bool) -> dict[str, Any]:
    return {"chat_template_kwargs": {"enable_thinking": is_on}}


class ChatBuilder:
    """Neighbouring turns of one role become one message, since many templates need that."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []
        self._calls = 0
        self._unanswered: dict[str | None, deque[str]] = defaultdict(deque)

    def say(self, role: str, part: Part) -> None:
        self._open(role)["content"].append(part)

    def think(self, role: str, text: str) -> None:
        self._open(role).setdefault("reasoning", []).append(text)

    def call(self, role: str, name: str, arguments: Any, call_id: str | None) -> str:
        """Returns the call's id, which is made up if it has none."""
        self._calls += 1
        call_id = call_id or f"call_{self._calls}"
        self._unanswered[name].append(call_id)
        call = tool_of({"name": name, "arguments": arguments or {}})
        self._open(role).setdefault("tool_calls", []).append({"id": call_id} | call)
        return call_id

    def answer(self, parts: list[Part], call_id: str | None, name: str | None = None) -> None:
        """With no id, it answers the first open call of the function `name`."""
        if waiting := self._unanswered.get(name):
            first = waiting.popleft()
            call_id = call_id or first
        message = {"role": "tool", "content": parts or [text_part("")]}
        self._messages.append(message | ({"tool_call_id": call_id} if call_id else {}))

    def fields(self) -> dict[str, Any]:
        """A last message from the assistant is the start of its answer, as providers take it."""
        for message in self._messages:
            parts = message["content"]
            if len(parts) == 1 and parts[0]["type"] == "text":
                message["content"] = parts[0]["text"]
            elif not parts:
                message["content"] = None
            if "reasoning" in message:
                message["reasoning"] = "\n".join(message["reasoning"])
        last = self._messages[-1] if self._messages else {}
        is_begun = last.get("role") == "assistant" and "tool_calls" not in last
        return {"messages": self._messages, "continue_final_message": is_begun or None}

    def _open(self, role: str) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]
