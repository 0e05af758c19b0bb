"""The client that `batchmill.local` returns."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack

from batchmill.client.sync_client import Client


class OwningClient(Client):
    """It stops its service when it closes, and waits for a batch only while `check` passes."""

    def __init__(self, url: str, service: ExitStack, check: Callable[[], None]) -> None:
        super().__init__(url)
        self._inner._waiter.check = check
        self._stop = weakref.finalize(self._thread, service.close)  # at the latest, on exit

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._stop()
