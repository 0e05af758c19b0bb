"""Turning a stream of input rows into a published batch."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from batchmill.inputs import InputTypes, fields_in_overrides, labels_for
from batchmill.process_pool import ProcessPool
from batchmill.protocol import (
    InputRow,
    InvalidInput,
    KeyConflict,
    ParsedRow,
    QueueUnavailable,
    Record,
    Refusal,
    Row,
    UnknownModel,
    check_fields,
    place,
    record_for,
)
from batchmill.store import BatchOptions, DraftBase, fleet
from batchmill.submit.ordering import SortKey
from batchmill.submit.packing import Packer
from batchmill.submit.preparing import Prepared, prepare
from batchmill.submit.row_builder import RowBuilder

MAX_MODELS = 64
MAX_PRIORITY = 1_000_000
MAX_DEADLINE_SECONDS = 366 * 86400
PROBLEMS_SHOWN = 10


class Submission:
    """Checks rows as they come and uploads them. Nothing is queued until `publish`.

    Use it as an async context manager, which removes the upload if it was not published.
    With `dedupe`, rows that have the same request are marked, so that they may share an answer.
    With `parallel`, rows may be checked in other processes, and so after `add` has returned.
    `earlier` can supply a row's result from another batch, in which case the row does not run.
    `check` can raise a `Refusal` for a request that the usual checks passed.
    `watch` is shown each row's line and what was parsed.
    """

    def __init__(
        self,
        new_draft: Callable[[BatchOptions], DraftBase],
        options: BatchOptions,
        *,
        model: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        strict: bool = False,
        dedupe: bool = True,
        parallel: bool = False,
        earlier: Callable[[Row], tuple[Row, Record | None]] = lambda row: (row, None),
        check: Callable[[Row], object] = lambda row: None,
        watch: Callable[[int, ParsedRow], None] = lambda line, parsed: None,
    ) -> None:
        check_options(options)
        self._options = options
        self._overrides = checked_overrides(overrides, model)
        self._strict = strict
        self._dedupe = dedupe and options.keep_seconds is None
        self._earlier = earlier
        self._check = check
        self._watch = watch
        self._draft = new_draft(options)
        self._types = InputTypes()
        self._urls: set[str | None] = set()
        self._packer = Packer(self._draft)
        self._pool = ProcessPool(None if parallel else 0)
        self._prepare = partial(prepare, overrides=self._overrides, dedupe=dedupe)
        self._chunks: deque[tuple[list[object], Future[list[Prepared]]]] = deque()
        self._rows = RowBuilder(self._overrides)
        self._known: dict[str, str] = {}
        self._names: set[str] = set()
        self._keyed: tuple[str, str] | None = None
        self._published = False
        self.refused = 0
        self.problems: list[str] = []  # the first few refusals

    @property
    def id(self) -> str:
        """Over HTTP it is empty until rows have gone up."""
        return self._draft.id

    @property
    def rows(self) -> int:
        return self._rows.rows

    async def __aenter__(self) -> "Submission":
        opening = await self._draft.open()
        self._known, self._keyed = opening.names, opening.keyed
        model = self._overrides.get("model")
        if model and self._known and model not in self._known:
            raise UnknownModel(str(fleet.refuse_model(model, self._known)))
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._pool.close()
        self._rows.close()
        if not self._published:
            with suppress(QueueUnavailable, TimeoutError):  # then the draft expires by itself
                async with asyncio.timeout(5):
                    await self._draft.discard()

    async def add(self, items: list[object]) -> None:
        for item in items:
            self._types.add(item.types if isinstance(item, InputRow) else b"")
        self._chunks.append((items, preparing := self._pool.submit(self._prepare, items)))
        await self._take_chunks(leaving=0 if preparing.done() else self._pool.ahead)
        await asyncio.sleep(0)

    async def publish(self) -> str:
        """Queue the batch and return its id, or that of the same batch under the same key."""
        await self._take_chunks(leaving=0)
        self._pool.close()
        if not self.rows:
            raise InvalidInput("the input has no rows")
        if self._strict and self.refused:
            raise InvalidInput(f"nothing was queued: {self.refusals()}")
        digest = self._rows.digest.hexdigest()
        if self._keyed:
            batch, its_digest = self._keyed
        else:
            await self._packer.flush()
            labels = labels_for(self._overrides, self._urls, self._dedupe) | self._types.labels()
            batch, its_digest = await self._draft.publish(digest, labels)
        if its_digest != digest:
            raise KeyConflict(
                f"the key {self._options.key!r} belongs to {batch}, which has other rows or "
                "settings; use another key, or delete that batch"
            )
        self._published = batch == self._draft.id
        return batch

    def refusals(self) -> str:
        more = self.refused - len(self.problems)
        lines = [*self.problems, *([f"and {more:,} more"] if more else [])]
        return "\n  ".join([f"{self.refused:,} of {self.rows:,} rows cannot run", *lines])

    async def _take_chunks(self, leaving: int) -> None:
        while len(self._chunks) > leaving:
            items, preparing = self._chunks.popleft()
            prepared = (
                preparing.result() if preparing.done() else await asyncio.wrap_future(preparing)
            )
            while prepared:
                for file, line, fields, key in prepared:
                    if taken := self._rows.number(
                        file, line, ParsedRow(*fields) if fields else None
                    ):
                        self._add(*taken, key)
                items = items[len(prepared) :]
                prepared = self._prepare(items)

    def _add(self, row: Row, parsed: ParsedRow, key: SortKey | None) -> None:
        self._watch(row.line, parsed)
        self._urls.add(parsed.url)
        queue = parsed.refusal or self._queue_for(row, parsed.model)
        if isinstance(queue, Refusal):
            self.refused += 1
            if len(self.problems) < PROBLEMS_SHOWN:
                self.problems.append(f"{place(row.file, row.line)}: {queue}")
        if self._keyed or (self._strict and self.refused):
            return  # this upload will not be published
        if isinstance(queue, Refusal):
            self._packer.add(None, row, record_for(row, queue, attempts=0))
        else:
            row, record = self._earlier(row)
            assert key
            self._packer.add(queue, row, record or key)

    def _queue_for(self, row: Row, name: str | None) -> str | Refusal:
        try:
            self._check(row)
        except Refusal as refusal:
            return refusal
        if isinstance(found := fleet.model_for(name, self._known), Refusal):
            return found
        if found not in self._names and len(self._names) == MAX_MODELS:
            return Refusal(f"a batch can name at most {MAX_MODELS} models", param="model")
        self._names.add(found)
        return found


def check_options(options: BatchOptions) -> None:
    if not isinstance(options.owner, str) or not options.owner:
        raise InvalidInput("the owner must be a string that is not empty")
    if options.key is not None and not (isinstance(options.key, str) and options.key):
        raise InvalidInput("the key must be a string that is not empty")
    check_priority(options.priority)
    if options.deadline is not None and not (
        type(options.deadline) in (int, float) and 0 < options.deadline <= MAX_DEADLINE_SECONDS
    ):
        raise InvalidInput("the deadline must be a number of seconds above 0, and at most a year")


def check_priority(priority: int) -> None:
    if type(priority) is not int or abs(priority) > MAX_PRIORITY:
        raise InvalidInput(
            f"the priority must be a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}"
        )


def checked_overrides(given: Mapping[str, Any] | None, model: str | None = None) -> dict[str, Any]:
    overrides = fields_in_overrides(given) | ({"model": model} if model else {})
    try:
        check_fields(overrides)
    except Refusal as refusal:
        raise InvalidInput(f"cannot set this on every row: {refusal}") from None
    return overrides
