"""Direct answers: OpenAI's /v1/chat/completions and /v1/completions, and the client's own route."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Raw, Struct

from batchmill.client import DEFAULT_OWNER
from batchmill.protocol import (
    CHAT_URL,
    MAX_ROW_CHARACTERS,
    TEXT_URL,
    ChatRequest,
    Record,
    Refusal,
    check_json,
)
from batchmill.transport import Piece
from batchmill_router.api.bodies import raw_body
from batchmill_router.api.chunks import EVENTS, Chunks
from batchmill_router.api.dependencies import ApiState, Owner, State, Who
from batchmill_router.api.errors import ApiError
from batchmill_router.api.replies import LongReply, line_of, while_connected
from batchmill_router.api.specification import takes_json

MAX_OPEN = 1024  # for one owner on one API replica, so that the others keep room
INLINE_BYTES = 64 << 10  # a larger request is checked away from the loop that answers requests

routes = APIRouter()


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class Streaming(Struct, frozen=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None


_SPECIFIED = takes_json(ChatRequest, Streaming)


@routes.post(CHAT_URL, openapi_extra=_SPECIFIED)
async def chat_completion(request: Request, state: State, owner: Owner) -> Response:
    """Answer a chat ahead of the batches, whole or as server-sent events."""
    return await _answer(request, state, owner, CHAT_URL)


@routes.post(TEXT_URL, openapi_extra=_SPECIFIED)
async def text_completion(request: Request, state: State, owner: Owner) -> Response:
    """Continue a prompt ahead of the batches, whole or as server-sent events."""
    return await _answer(request, state, owner, TEXT_URL)


@routes.post("/v1/queue/answers", include_in_schema=False)
async def answer_in_pieces(
    request: Request, state: State, who: Who, streamed: bool, owner: str = DEFAULT_OWNER
) -> Response:
    pieces = _pieces(state, await _text_of(request), who.acting_for(owner), streamed)

    async def lines() -> AsyncGenerator[bytes, None]:
        async with aclosing(pieces):
            async for piece in pieces:
                yield line_of(piece)

    return LongReply(request, lines())


async def _answer(request: Request, state: ApiState, owner: str, url: str) -> Response:
    text = await _text_of(request)
    is_small = len(text) <= INLINE_BYTES
    row, how = _row_of(text, url) if is_small else await asyncio.to_thread(_row_of, text, url)
    pieces = _pieces(state, row, owner, bool(how.stream))
    if not how.stream:
        body = await while_connected(request.receive, _whole(pieces))
        return Response(body, media_type="application/json")
    chunks = Chunks(url == CHAT_URL, bool(how.stream_options and how.stream_options.include_usage))

    async def events() -> AsyncGenerator[bytes, None]:
        async with aclosing(pieces):
            async for piece in pieces:
                if piece.record:
                    _body_of(piece.record)
                if not piece.waiting:
                    yield chunks.events_for(piece)

    return LongReply(request, events(), EVENTS)


async def _text_of(request: Request) -> str:
    try:
        return (await raw_body(request, 4 * MAX_ROW_CHARACTERS)).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ApiError(400, "the body must be JSON in UTF-8") from None


def _row_of(text: str, url: str) -> tuple[str, Streaming]:
    """The line that a batch file would have for this request."""
    try:
        check_json(text)
        fields = msgspec.json.decode(text, type=dict[str, Raw])
        how = msgspec.json.decode(text, type=Streaming)
    except Refusal as refusal:
        raise ApiError(refusal.status, str(refusal), code=refusal.code) from None
    except msgspec.DecodeError as error:
        raise ApiError(
            400, f"the body must be a JSON request: {error}".replace("`$.", "`")
        ) from None
    fields.pop("stream", None)
    return msgspec.json.encode({"url": url, "body": fields}).decode(), how


async def _pieces(
    state: ApiState, row: str, owner: str, streamed: bool
) -> AsyncGenerator[Piece, None]:
    if state.answering[owner] >= MAX_OPEN:
        advice = f"an owner can wait for {MAX_OPEN:,} direct answers at once; submit a batch"
        raise ApiError(429, advice, code="too_many_requests")
    if len(row) <= INLINE_BYTES:
        pieces = state.queue.answer(row, owner, streamed)
    else:
        pieces = state.background.iterate(state.background.queue.answer(row, owner, streamed))
    state.answering[owner] += 1
    try:
        async with aclosing(pieces):
            async for piece in pieces:
                yield piece
    finally:
        state.answering[owner] -= 1


async def _whole(pieces: AsyncGenerator[Piece, None]) -> bytes:
    (record,) = [piece.record async for piece in pieces if piece.record]
    return _body_of(record)


def _body_of(record: Record) -> bytes:
    if error := record.error:
        raise ApiError(error.status_code or 500, error.message, param=error.param, code=error.code)
    assert record.completion
    return record.completion.body
