"""Giving back the memory that a burst of requests has freed. glibc would keep it for the next."""

import asyncio
import ctypes
import gc

from starlette.types import ASGIApp, Receive, Scope, Send

TRIM_SECONDS = 10.0  # after a request's end, and so at most this often


class Trimming:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._is_due = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        finally:
            if not self._is_due:
                self._is_due = True
                asyncio.get_running_loop().call_later(TRIM_SECONDS, self._trim)

    def _trim(self) -> None:
        self._is_due = False
        gc.collect()  # a request that failed leaves its body in a cycle with the traceback
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
