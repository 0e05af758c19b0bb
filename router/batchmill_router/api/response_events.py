"""A streamed answer as the server-sent events of OpenAI's Responses API.

Each item ends before the next begins. A message is open until the answer ends, so calls, and any
reasoning that came after some of the message, follow it then.
"""

import itertools
from collections.abc import Iterator

import msgspec
from msgspec.structs import asdict, replace

from batchmill.protocol import (
    Delta,
    StoredResult,
    begun_response,
    body_text,
    message_item,
    reasoning_item,
)
from batchmill.transport import Piece
from batchmill_router.api.chunks import Chunks, event_of
from batchmill_router.api.http.errors import ApiError, error_object
from batchmill_router.api.objects import Object

_TEXTS = {"message": "output_text", "reasoning": "reasoning_text"}


class ResponseEvents:
    def __init__(self, echo: bytes, metadata: bytes) -> None:
        """Both are the request's, as JSON."""
        self.framing = replace(Chunks.framing, failure=self._failure, ending=b"")
        self._echo, self._metadata = echo, metadata
        self._numbers = itertools.count()
        self._id = ""
        self._output: list[Object] = []  # the items that have ended
        self._open: Object | None = None
        self._thought: list[str] = []  # what has been sent of the reasoning

    def events_for(self, piece: Piece) -> bytes:
        events = []
        if piece.opened:
            metadata = msgspec.json.decode(self._metadata)
            begun = begun_response(asdict(piece.opened), self._echo, metadata)
            self._id = begun["id"]
            events += [self._event(name, response=begun) for name in ("created", "in_progress")]
        for delta in piece.deltas:
            events += self._grow(delta)
        if piece.record:
            events += self._finish(piece.record)
        return b"".join(events)

    def _grow(self, delta: Delta) -> Iterator[bytes]:
        has_message = self._open is not None and self._open["type"] == "message"
        if delta.reasoning and not has_message:
            if self._open is None:
                yield from self._begin(reasoning_item(self._id, ""))
            self._thought.append(delta.reasoning)
            yield self._delta(delta.reasoning)
        if delta.content:
            if not has_message:
                if self._open:
                    yield from self._end(reasoning_item(self._id, "".join(self._thought)))
                yield from self._begin(message_item(self._id, "", [], "in_progress"))
            yield self._delta(delta.content)

    def _finish(self, record: StoredResult) -> Iterator[bytes]:
        response = msgspec.json.decode(body_text(record))
        left = {item["id"]: item for item in response["output"]}
        if self._open:
            yield from self._end(left.pop(self._open["id"]))
        for item in left.values():
            if item["type"] == "reasoning":
                if not (rest := _text_of(item)[sum(map(len, self._thought)) :]):
                    continue
                item = reasoning_item(self._id + "1" * bool(self._thought), rest)
            yield from self._begin(item)
            if text := _text_of(item):
                yield self._delta(text)
            yield from self._end(item)
        yield self._event(response["status"], response=response | {"output": self._output})

    def _begin(self, item: Object) -> Iterator[bytes]:
        self._open, index = item, len(self._output)
        empty: Object = {"content": []} if "content" in item else {"arguments": ""}
        begun = item | empty | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=index, item=begun)
        for part in item.get("content", ()):
            yield self._in_item("content_part.added", part=part | {"text": ""})

    def _delta(self, text: str) -> bytes:
        assert self._open
        kind = _TEXTS.get(self._open["type"], "function_call_arguments")
        scores: Object = {"logprobs": []} if kind == "output_text" else {}
        return self._in_item(f"{kind}.delta", delta=text, **scores)

    def _end(self, item: Object) -> Iterator[bytes]:
        if item["type"] == "function_call":
            call = {name: item[name] for name in ("name", "arguments")}
            yield self._in_item("function_call_arguments.done", **call)
        for part in item.get("content", ()):
            said = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._in_item(f"{part['type']}.done", **said)
            yield self._in_item("content_part.done", part=part)
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._open = None

    def _in_item(self, kind: str, /, **fields: object) -> bytes:
        assert self._open
        place = {"item_id": self._open["id"], "output_index": len(self._output)}
        if "content" in self._open:
            place["content_index"] = 0
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return self._numbered(f"response.{kind}", fields)

    def _failure(self, error: ApiError) -> bytes:
        """OpenAI's schema has the cause at the top, and its SDK raises only for the key `error`."""
        cause = {"code": error.code, "message": str(error), "param": error.param}
        return self._numbered("error", cause | error_object(error))

    def _numbered(self, kind: str, fields: Object) -> bytes:
        event = {"type": kind, "sequence_number": next(self._numbers)} | fields
        return f"event: {kind}\n".encode() + event_of(event)


def _text_of(item: Object) -> str:
    return str(item["content"][0]["text"] if "content" in item else item["arguments"])
