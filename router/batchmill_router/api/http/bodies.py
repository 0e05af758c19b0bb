"""Reading a request's body, up to a limit."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec
from fastapi import Request

from batchmill_router.api.http.errors import ApiError

MAX_BODY_BYTES = 1 << 20
STALL_SECONDS = 45

T = TypeVar("T")


async def pieces_of(request: Request) -> AsyncIterator[bytes]:
    """Nothing else notices a connection that has died in the middle of a body."""
    pieces = request.stream()
    while True:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                piece = await anext(pieces, None)
        except TimeoutError:
            raise ApiError(408, f"no more of the body came for {STALL_SECONDS} s") from None
        if piece is None:
            return
        yield piece


async def raw_body(request: Request, limit: int, advice: str = "") -> bytes:
    body = bytearray()
    async for piece in pieces_of(request):
        body += piece
        if len(body) > limit:
            raise ApiError(413, f"the body is over {limit:,} bytes{advice}")
    return bytes(body)


async def json_body(request: Request, kind: type[T]) -> T:
    body = await raw_body(request, MAX_BODY_BYTES, "; rows go in a file")
    try:
        return msgspec.json.decode(body or b"{}", type=kind)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(.*?)`", str(error))
        raise ApiError(400, str(error).replace("`$.", "`"), param=named and named[1]) from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(400, f"the body must be a JSON object: {error}") from error
