"""Giving back the memory that a burst of requests has freed. glibc would keep it for the next."""

import asyncio
import ctypes
import gc

from starlette.types import ASGIApp, Receive, Scope, Send

TRIM_SECONDS = 10.0  # after a request's end, and so at most this often
# Left to itself, glibc raises these, until each thread keeps up to 64 MB that no trim reaches.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, THRESHOLD_BYTES = -1, -3, 1 << 20
# Python's own allocator keeps a whole megabyte for one object that lives on in it.
ENVIRONMENT = {"PYTHONMALLOC": "malloc"}


class Trimming:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._is_due = False
        _glibc("mallopt", M_TRIM_THRESHOLD, THRESHOLD_BYTES)
        _glibc("mallopt", M_MMAP_THRESHOLD, THRESHOLD_BYTES)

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
        _glibc("malloc_trim", 0)


def _glibc(name: str, *arguments: int) -> None:
    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)
