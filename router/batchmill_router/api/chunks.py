"""A streamed answer as OpenAI's server-sent events."""

from collections import Counter
from typing import Any

import msgspec
from msgspec import Raw

from batchmill.protocol import Delta
from batchmill.store import Opened
from batchmill.transport import Piece
from batchmill_router.api.http.errors import ApiError, error_object
from batchmill_router.api.http.replies import Framing
from batchmill_router.api.objects import Object

_IN_DELTAS = ("message", "text")
_OF_EVERY_CHUNK = {"object", "choices", "usage", *Opened.__struct_fields__}


def event_of(value: object) -> bytes:
    # Some readers also end a line at these, which JSON leaves as they are.
    text = msgspec.json.encode(value)
    for character in "\x85\u2028\u2029":
        text = text.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: " + text + b"\n\n"


def _failure_event(error: ApiError) -> bytes:
    return event_of(error_object(error))


class Chunks:
    framing = Framing("text/event-stream", b": waiting\n\n", _failure_event, b"data: [DONE]\n\n")

    def __init__(self, is_chat: bool, include_usage: bool) -> None:
        self._is_chat = is_chat
        self._include_usage = include_usage
        self._common: Object = {}
        self._begun = 0  # choices
        self._calls = Counter[int]()

    def events_for(self, piece: Piece) -> bytes:
        if piece.opened:
            kind = "chat.completion.chunk" if self._is_chat else "text_completion"
            self._common = msgspec.structs.asdict(piece.opened) | {"object": kind}
        chunks = []
        for delta in piece.deltas:
            chunks += [*self._begin(delta.index), self._chunk(self._choice(delta))]
        if piece.record and piece.record.completion:
            chunks += self._last_chunks(piece.record.completion.body)
        return b"".join(map(event_of, chunks))

    def _begin(self, last: int) -> list[Object]:
        """OpenAI's SDK needs choices to appear in their order, and each first with nothing else."""
        indexes = range(self._begun, last + 1) if self._is_chat else ()
        self._begun += len(indexes)
        role = {"delta": {"role": "assistant"}}
        return [self._chunk(self._choice(Delta(index)) | role) for index in indexes]

    def _last_chunks(self, encoded: bytes) -> list[Object]:
        """They have all that a delta lacks, such as the flags and any log probabilities."""
        body, chunks = msgspec.json.decode(encoded, type=dict[str, Raw]), []
        for choice in msgspec.json.decode(body["choices"], type=list[dict[str, Raw]]):
            index = msgspec.json.decode(choice["index"])
            message = msgspec.json.decode(choice["message"]) if self._is_chat else {}
            rest = {name: value for name, value in choice.items() if name not in _IN_DELTAS}
            last = self._choice(Delta(index, "" if message.get("content") == "" else None))
            if call := message.get("function_call"):
                last["delta"]["function_call"] = call
            chunks += [*self._begin(index), self._chunk(last | rest)]
        chunks[-1] |= {name: value for name, value in body.items() if name not in _OF_EVERY_CHUNK}
        if self._include_usage:
            chunks.append(self._common | {"choices": [], "usage": body["usage"]})
        return chunks

    def _chunk(self, choice: Object) -> Object:
        return self._common | {"choices": [choice]}

    def _choice(self, delta: Delta) -> Object:
        index = delta.index
        choice = {"index": index, "finish_reason": None, "logprobs": None}
        if not self._is_chat:
            return choice | {"text": delta.content or ""}
        said: dict[str, Any] = {}
        if delta.content is not None:
            said["content"] = delta.content
        if delta.reasoning:
            said["reasoning"] = delta.reasoning
        if delta.tool_calls:
            numbered = enumerate(delta.tool_calls, start=self._calls[index])
            said["tool_calls"] = [{"index": number, **call} for number, call in numbered]
            self._calls[index] += len(delta.tool_calls)
        return choice | {"delta": said}
