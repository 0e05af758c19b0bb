"""Letting a browser download by itself, straight to disk.

A link cannot carry a header, and a URL is logged. So a form with the field `key` can be posted to a
batch's content, and is from here on the GET with that key.
"""

import asyncio
import re
from contextlib import suppress
from urllib.parse import parse_qs

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from batchmill_router.api.http.bodies import raw_body
from batchmill_router.api.http.errors import ApiError

MAX_FORM_BYTES, FORM_SECONDS = 8192, 10
_DOWNLOAD = re.compile(r"/v1/batches/[^/]+/content")


class KeyInForm:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and _DOWNLOAD.fullmatch(scope["path"]):
            headers = list(scope["headers"])
            with suppress(ApiError, ClientDisconnect, TimeoutError, LookupError, ValueError):
                async with asyncio.timeout(FORM_SECONDS):
                    form = await raw_body(Request(scope, receive), MAX_FORM_BYTES)
                # First, as a proxy's own sign-in may have added such a header.
                headers.insert(0, (b"authorization", b"Bearer " + parse_qs(form)[b"key"][0]))
            scope = {**scope, "method": "GET", "headers": headers}
        await self._app(scope, receive, send)
