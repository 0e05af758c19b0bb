"""Remembers what a slow check found, since the rows of a batch mostly share their schemas."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator

from msgspec import Struct

from batchmill_workers.limits.budget import NotQuick, in_a_hurry

_VERDICTS = 4096


class Verdict(Struct):
    """What is known of one text, such as a schema."""

    settled: bool = False
    problem: str | None = None
    slow: bool = False

    @contextlib.contextmanager
    def noting_slowness(self) -> Iterator[None]:
        """Only one row need find out that the text is slow, until another gets through it."""
        if self.slow and in_a_hurry():
            raise NotQuick
        try:
            yield
        except NotQuick:
            self.slow = True
            raise
        self.slow = False


class Verdicts:
    """Remembers the latest texts by their digests, since a text can be megabytes long."""

    def __init__(self) -> None:
        self._by_digest = functools.lru_cache(_VERDICTS)(lambda _: Verdict())

    def on(self, text: str) -> Verdict:
        return self._by_digest(hashlib.sha256(text.encode(errors="surrogatepass")).digest())

    def problem(self, text: str, find: Callable[[], str | None]) -> str | None:
        verdict = self.on(text)
        if not verdict.settled:
            with verdict.noting_slowness():
                verdict.problem = find()
            verdict.settled = True
        return verdict.problem
