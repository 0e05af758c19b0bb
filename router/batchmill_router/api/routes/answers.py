"""Direct answers: a route for each endpoint that a row can have, and the client's own route."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from msgspec import Struct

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
    RerankRequest,
    StoredResult,
    body_text,
)
from batchmill.transport import Piece, wire
from batchmill_router.api.dependencies import ApiState, Owner, State, Who
from batchmill_router.api.direct_rows import DirectRows, Streaming, direct_rows_of
from batchmill_router.api.http.bodies import pieces_of
from batchmill_router.api.http.errors import ApiError, too_many
from batchmill_router.api.http.replies import LongReply, line_of, while_connected
from batchmill_router.api.http.specification import takes_json
from batchmill_router.api.prompt_lists import as_one

MAX_OPEN = 1024  # of one owner
# On one API replica. They leave room for other owners, and for the other routes.
MAX_OPEN_FOR_ALL = 3072
MAX_OPEN_BYTES = 256 << 20  # of one owner's requests
INLINE_BYTES = 64 << 10  # a larger request is checked away from the loop that answers requests

routes = APIRouter()


class TextBody(Struct, frozen=True):
    prompt: str | list[str | int | list[int]]


class ResponsesBody(Struct, frozen=True):
    """As OpenAI has it, with its other fields."""

    input: str | list[dict[str, Any]]
    model: str | None = None


class OpenRequest:
    """What a request holds counts against its owner until the reply has ended."""

    def __init__(self, state: ApiState, owner: str) -> None:
        self.owner, self.text = owner, ""
        self._state = state
        self._slots = state.slots.of(owner, "answers", MAX_OPEN)
        self._rows = self._size = 0

    async def hold(self, rows: int = 0, size: int = 0) -> None:
        if rows and not await self._slots.take(rows):
            raise _too_many()
        self._count(rows, size)
        is_full = rows and self._state.answering.total() > MAX_OPEN_FOR_ALL
        if is_full or self._state.answering_bytes[self.owner] > MAX_OPEN_BYTES:
            raise _too_many()

    def release(self) -> None:
        self._slots.release(self._rows)
        self._count(-self._rows, -self._size)

    def _count(self, rows: int, size: int) -> None:
        self._rows += rows
        self._size += size
        self._state.answering[self.owner] += rows
        self._state.answering_bytes[self.owner] += size


def _too_many() -> ApiError:
    return too_many(
        f"an owner can have {MAX_OPEN:,} direct answers open at once, and all owners "
        f"{MAX_OPEN_FOR_ALL:,}; its requests can have {MAX_OPEN_BYTES:,} bytes; wait, or submit a "
        "batch"
    )


async def _admitted(request: Request, state: State, owner: Owner) -> AsyncIterator[OpenRequest]:
    asked, body = OpenRequest(state, owner), bytearray()
    try:
        await asked.hold(rows=1)
        async for piece in pieces_of(request):
            body += piece
            if len(body) > 4 * MAX_ROW_CHARACTERS:
                raise ApiError(413, f"the request is over {MAX_ROW_CHARACTERS:,} characters")
            await asked.hold(size=len(piece))
        asked.text = _text_of(body)
        yield asked
    finally:
        asked.release()


def _text_of(body: bytearray) -> str:
    try:
        return body.decode("utf-8-sig")
    except UnicodeError as error:
        raise ApiError(400, f"the body must be a JSON request in UTF-8: {error}") from None


Admitted = Annotated[OpenRequest, Depends(_admitted, scope="request")]


@routes.post(CHAT_URL, openapi_extra=takes_json(ChatRequest, Streaming))
async def chat_completion(request: Request, state: State, asked: Admitted) -> Response:
    """Answer a chat ahead of the batches, whole or as server-sent events."""
    return await _answer(request, state, asked, CHAT_URL)


@routes.post(TEXT_URL, openapi_extra=takes_json(ChatRequest, Streaming, TextBody))
async def text_completion(request: Request, state: State, asked: Admitted) -> Response:
    """Continue a prompt, or several, ahead of the batches, whole or as server-sent events."""
    return await _answer(request, state, asked, TEXT_URL)


@routes.post(EMBEDDINGS_URL, openapi_extra=takes_json(EmbeddingRequest, one_or_many="input"))
async def embeddings(request: Request, state: State, asked: Admitted) -> Response:
    """Embed texts ahead of the batches."""
    return await _answer(request, state, asked, EMBEDDINGS_URL)


@routes.post(RERANK_URL, openapi_extra=takes_json(RerankRequest, one_or_many="documents"))
async def rerank(request: Request, state: State, asked: Admitted) -> Response:
    """Rank documents for a query, ahead of the batches."""
    return await _answer(request, state, asked, RERANK_URL)


@routes.post(RESPONSES_URL, openapi_extra=takes_json(ResponsesBody, Streaming))
async def response(request: Request, state: State, asked: Admitted) -> Response:
    """Answer a request of the Responses API ahead of the batches. Nothing is stored."""
    return await _answer(request, state, asked, RESPONSES_URL)


@routes.post(f"/v1/{wire.QUEUE}/answers", include_in_schema=False)
async def answer_in_pieces(
    request: Request,
    state: State,
    who: Who,
    asked: Admitted,
    streamed: bool,
    owner: str = DEFAULT_OWNER,
) -> Response:
    pieces = _pieces(state, DirectRows([asked.text]), who.acting_for(owner), streamed)

    async def lines() -> AsyncGenerator[bytes, None]:
        async with aclosing(pieces):
            async for piece in pieces:
                yield line_of(piece)

    return LongReply(request, lines())


async def _answer(request: Request, state: ApiState, asked: OpenRequest, url: str) -> Response:
    read = partial(direct_rows_of, asked.text, url, state.config)
    rows = read() if len(asked.text) <= INLINE_BYTES else await asyncio.to_thread(read)
    if further := len(rows.lines) - 1:
        await asked.hold(further, rows.size)
    pieces = _pieces(state, rows, asked.owner, rows.writer is not None)
    if (writer := rows.writer) is None:
        body = await while_connected(request.receive, _whole(pieces))
        return Response(body, media_type="application/json")

    async def events() -> AsyncGenerator[bytes, None]:
        async with aclosing(pieces):
            async for piece in pieces:
                if piece.record:
                    yield await _written(piece.record, partial(writer.events_for, piece))
                elif not piece.waiting:
                    yield writer.events_for(piece)

    return LongReply(request, events(), writer.framing)


def _pieces(
    state: ApiState, rows: DirectRows, owner: str, streamed: bool
) -> AsyncGenerator[Piece, None]:
    is_small = rows.size <= INLINE_BYTES
    queue = state.queue if is_small else state.background.queue
    answers = [queue.answer(line, owner, streamed) for line in rows.lines]
    pieces = answers[0] if len(answers) == 1 else as_one(answers, rows.n)
    return pieces if is_small else state.background.iterate(pieces)


async def _whole(pieces: AsyncGenerator[Piece, None]) -> bytes:
    (record,) = [piece.record async for piece in pieces if piece.record]
    return await _written(record, partial(body_text, record))


async def _written(record: StoredResult, write: Callable[[], bytes]) -> bytes:
    if error := record.error:
        raise ApiError(error.status_code or 500, error.message, param=error.param, code=error.code)
    is_small = record.completion and record.completion.size <= INLINE_BYTES
    return write() if is_small else await asyncio.to_thread(write)
