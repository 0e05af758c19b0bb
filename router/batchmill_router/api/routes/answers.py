"""Direct answers: a route for each endpoint that a row can have, and the client's own route."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from msgspec import Raw, Struct

from batchmill.protocol import (
    CHAT_URL,
    DEFAULT_OWNER,
    EMBEDDINGS_URL,
    MAX_ROW_CHARACTERS,
    RERANK_URL,
    RESPONSES_URL,
    TEXT_URL,
    ChatRequest,
    EmbeddingRequest,
    Refusal,
    RerankRequest,
    StoredResult,
    body_text,
    check_json,
)
from batchmill.transport import Piece, wire
from batchmill_router.api.chunks import EVENTS, Chunks
from batchmill_router.api.dependencies import ApiState, Owner, State, Who
from batchmill_router.api.http.bodies import pieces_of
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.http.replies import LongReply, line_of, while_connected
from batchmill_router.api.http.specification import takes_json

# On one API replica. They leave room for other owners, and for the other routes.
MAX_OPEN, MAX_OPEN_FOR_ALL = 1024, 3072
MAX_OPEN_BYTES = 256 << 20  # of one owner's requests
INLINE_BYTES = 64 << 10  # a larger request is checked away from the loop that answers requests

routes = APIRouter()


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class Streaming(Struct, frozen=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class ResponsesBody(Struct, frozen=True):
    """As OpenAI has it, with its other fields."""

    input: str | list[dict[str, Any]]
    model: str | None = None


async def _admitted_text(request: Request, state: State, owner: Owner) -> AsyncIterator[str]:
    """The request's body. It counts against its owner until the reply has ended."""
    body = bytearray()
    state.answering[owner] += 1
    try:
        if state.answering[owner] > MAX_OPEN or state.answering.total() > MAX_OPEN_FOR_ALL:
            raise _too_many()
        async for piece in pieces_of(request):
            body += piece
            state.answering_bytes[owner] += len(piece)
            if len(body) > 4 * MAX_ROW_CHARACTERS:
                raise ApiError(413, f"the request is over {MAX_ROW_CHARACTERS:,} characters")
            if state.answering_bytes[owner] > MAX_OPEN_BYTES:
                raise _too_many()
        yield _text_of(body)
    finally:
        state.answering[owner] -= 1
        state.answering_bytes[owner] -= len(body)


def _text_of(body: bytearray) -> str:
    try:
        return body.decode("utf-8-sig")
    except UnicodeError as error:
        raise ApiError(400, f"the body must be a JSON request in UTF-8: {error}") from None


def _too_many() -> ApiError:
    advice = "too many direct answers, or too large ones, are open at once; wait, or submit a batch"
    return ApiError(429, advice, code="too_many_requests")


Text = Annotated[str, Depends(_admitted_text, scope="request")]
_SPECIFIED = takes_json(ChatRequest, Streaming)


@routes.post(CHAT_URL, openapi_extra=_SPECIFIED)
async def chat_completion(request: Request, state: State, owner: Owner, text: Text) -> Response:
    """Answer a chat ahead of the batches, whole or as server-sent events."""
    return await _answer(request, state, owner, text, CHAT_URL)


@routes.post(TEXT_URL, openapi_extra=_SPECIFIED)
async def text_completion(request: Request, state: State, owner: Owner, text: Text) -> Response:
    """Continue a prompt ahead of the batches, whole or as server-sent events."""
    return await _answer(request, state, owner, text, TEXT_URL)


@routes.post(EMBEDDINGS_URL, openapi_extra=takes_json(EmbeddingRequest, one_or_many="input"))
async def embeddings(request: Request, state: State, owner: Owner, text: Text) -> Response:
    """Embed texts ahead of the batches."""
    return await _answer(request, state, owner, text, EMBEDDINGS_URL)


@routes.post(RERANK_URL, openapi_extra=takes_json(RerankRequest, one_or_many="documents"))
async def rerank(request: Request, state: State, owner: Owner, text: Text) -> Response:
    """Rank documents for a query, ahead of the batches."""
    return await _answer(request, state, owner, text, RERANK_URL)


@routes.post(RESPONSES_URL, openapi_extra=takes_json(ResponsesBody))
async def response(request: Request, state: State, owner: Owner, text: Text) -> Response:
    """Answer a request of the Responses API ahead of the batches. Nothing is stored."""
    return await _answer(request, state, owner, text, RESPONSES_URL)


@routes.post(f"/v1/{wire.QUEUE}/answers", include_in_schema=False)
async def answer_in_pieces(
    request: Request, state: State, who: Who, text: Text, streamed: bool, owner: str = DEFAULT_OWNER
) -> Response:
    pieces = _pieces(state, text, who.acting_for(owner), streamed)

    async def lines() -> AsyncGenerator[bytes, None]:
        async with aclosing(pieces):
            async for piece in pieces:
                yield line_of(piece)

    return LongReply(request, lines())


async def _answer(request: Request, state: ApiState, owner: str, text: str, url: str) -> Response:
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
                    _check(piece.record)
                if not piece.waiting:
                    yield chunks.events_for(piece)

    return LongReply(request, events(), EVENTS)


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
    if how.stream and url not in (CHAT_URL, TEXT_URL):
        problem = f"`stream` is not supported here, only at {CHAT_URL} and {TEXT_URL}"
        raise ApiError(400, problem, param="stream", code="unsupported_parameter")
    fields.pop("stream", None)
    return msgspec.json.encode({"url": url, "body": fields}).decode(), how


def _pieces(state: ApiState, row: str, owner: str, streamed: bool) -> AsyncGenerator[Piece, None]:
    if len(row) <= INLINE_BYTES:
        return state.queue.answer(row, owner, streamed)
    return state.background.iterate(state.background.queue.answer(row, owner, streamed))


async def _whole(pieces: AsyncGenerator[Piece, None]) -> bytes:
    (record,) = [piece.record async for piece in pieces if piece.record]
    _check(record)
    is_small = record.completion and record.completion.size <= INLINE_BYTES
    return body_text(record) if is_small else await asyncio.to_thread(body_text, record)


def _check(record: StoredResult) -> None:
    if error := record.error:
        raise ApiError(error.status_code or 500, error.message, param=error.param, code=error.code)
