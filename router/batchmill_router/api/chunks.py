"""A streamed answer as OpenAI's server-sent events."""

from collections import Counter
from typing import Any

import msgspec

from batchmill.protocol import Delta
from batchmill.store import Opened
from batchmill.transport import Piece
from batchmill_router.api.errors import ApiError, error_object
from batchmill_router.api.objects import Object
from batchmill_router.api.replies import Framing

_IN_DELTAS = ("message", "text")
_OF_EVERY_CHUNK = {"object", "choices", "usage", *Opened.__struct_fields__}


def _event(value: object) -> bytes:
    # Some readers also end a line at these, which JSON leaves as they are.
    text = msgspec.json.encode(value)
    for character in "\x85\u2028\u2029":
        text = text.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: " + text + b"\n\n"


def _failure_event(error: ApiError) -> bytes:
    return _event(error_object(error))


EVENTS = Framing("text/event-stream", b": waiting\n\n", _failure_event, b"data: [DONE]\n\n")


class Chunks:
    def __init__(self, is_chat: bool, include_usage: bool) -> None:
        self._is_chat = is_chat
        self._include_usage = include_usage
        self._common: Object = {}
        self._begun: set[int] = set()
        self._calls = Counter[int]()

    def events_for(self, piece: Piece) -> bytes:
        if piece.opened:
            kind = "chat.completion.chunk" if self._is_chat else "text_completion"
            self._common = msgspec.structs.asdict(piece.opened) | {"object": kind}
        chunks = [self._chunk(self._choice(delta)) for delta in piece.deltas]
        if piece.record and piece.record.completion:
            chunks += self._last_chunks(msgspec.json.decode(piece.record.completion.body))
        return b"".join(map(_event, chunks))

    def _last_chunks(self, body: Object) -> list[Object]:
        """They have all that a delta lacks, such as the flags and any log probabilities."""
        chunks = []
        for choice in body["choices"]:
            is_empty = self._is_chat and choice["message"]["content"] == ""
            rest = {name: value for name, value in choice.items() if name not in _IN_DELTAS}
            last = self._choice(Delta(choice["index"], "" if is_empty else None))
            chunks.append(self._chunk(last | rest))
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
        said: dict[str, Any] = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        if delta.content is not None:
            said["content"] = delta.content
        if delta.reasoning:
            said["reasoning"] = delta.reasoning
        if delta.tool_calls:
            numbered = enumerate(delta.tool_calls, start=self._calls[index])
            said["tool_calls"] = [{"index": number, **call} for number, call in numbered]
            self._calls[index] += len(delta.tool_calls)
        return choice | {"delta": said}
