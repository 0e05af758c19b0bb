"""Turning a stream of input rows into a published batch."""

import asyncio
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import msgspec

from batchmill.inputs import InputTypes, fields_in_overrides, labels_for, with_schema
from batchmill.processes import ProcessPool
from batchmill.protocol import (
    BatchSpec,
    InputRow,
    InvalidInput,
    KeyConflict,
    ParsedRow,
    QueueOptions,
    QueueUnavailable,
    QuotaExceeded,
    Refusal,
    Refusals,
    Row,
    RowOptions,
    check_fields,
    place,
    record_for,
)
from batchmill.store import FILLING_LABEL, Filling, Staging, fleet
from batchmill.submit.lookup import CacheCheck
from batchmill.submit.ordering import SortKey
from batchmill.submit.packing import Packer
from batchmill.submit.preparing import Prepared, prepare
from batchmill.submit.reuse import JOB_LABEL, RUN_LABEL, request_digests
from batchmill.submit.row_builder import RowBuilder

MAX_MODELS = 64


class Submission:
    """Checks rows as they come and uploads them. Nothing is queued until `publish`.

    Use it as an async context manager, which removes the upload if it was not published.
    With `parallel`, rows may be checked in other processes, and so after `add` has returned.
    `check` can raise a `Refusal` for a request that the usual checks passed.
    `watch` is shown each row's line and what was parsed.
    If the rows are only some of an input, the others' cache keys are `taken`, so that equal rows
    are other samples. `on_key` is then given each row's index and key, as the batch is published.
    """

    def __init__(
        self,
        stage: Callable[[QueueOptions], Staging],
        spec: BatchSpec,
        *,
        parallel: bool = False,
        check: Callable[[Row], object] = lambda row: None,
        watch: Callable[[int, ParsedRow], None] = lambda line, parsed: None,
        on_refusal: Callable[[str], object] | None = None,
        taken: Iterable[list[bytes]] = (),
        on_key: Callable[[int, bytes], object] | None = None,
    ) -> None:
        self._options = options = spec.queue
        self._overrides = overrides_of(spec.rows)
        self._strict = spec.rows.strict
        self._dedupe = dedupe = bool(spec.rows.dedupe) and options.kind == "listed"
        self._on_refusal = on_refusal or (lambda message: None)
        self._taken = taken
        self._on_key = on_key
        self._request: dict[str, str] | None = None  # the digests of the first that can run
        self._check = check
        self._watch = watch
        self._staged = stage(options)
        self._types = InputTypes()
        self._urls: set[str | None] = set()
        self._packer = Packer(self._staged)
        self._pool = ProcessPool(None if parallel else 0)
        hashed = dedupe or options.cache is not None
        self._prepare = partial(prepare, overrides=self._overrides, hashed=hashed)
        self._chunks: deque[tuple[list[object], Future[Prepared]]] = deque()
        self._rows = RowBuilder(self._overrides)
        self._known: dict[str, str] = {}
        self._names: set[str] = set()
        self._keyed: tuple[str, str] | None = None
        self._max_rows: int | None = None
        self._to_run = 0
        self._published = False
        self._refusals = Refusals()

    @property
    def id(self) -> str:
        """Over HTTP it is empty until rows have gone up."""
        return self._staged.id

    @property
    def rows(self) -> int:
        return self._rows.rows

    async def __aenter__(self) -> "Submission":
        opening = await self._staged.open()
        self._known, self._keyed, self._max_rows = opening.names, opening.keyed, opening.max_rows
        fleet.check_model(self._overrides.get("model"), self._known)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._pool.close()
        self._rows.close()
        if not self._published:
            with suppress(QueueUnavailable, TimeoutError):  # then it expires by itself
                async with asyncio.timeout(5):
                    await self._staged.discard()

    async def add(self, items: list[object]) -> None:
        for types, _ in groupby(i.types if isinstance(i, InputRow) else b"" for i in items):
            self._types.add(types)
        self._chunks.append((items, preparing := self._pool.submit(self._prepare, items)))
        await self._take_chunks(leaving=0 if preparing.done() else self._pool.ahead)
        await asyncio.sleep(0)

    async def look_up(self) -> CacheCheck:
        """How many of the rows the cache knows. Call either this or `publish`."""
        await self._take_chunks(leaving=0)
        return await self._packer.look_up(self._filling(), self._taken)

    async def publish(self) -> str:
        """Queue the batch and return its id, or that of the same batch under the same key."""
        await self._take_chunks(leaving=0)
        if not self.rows:
            raise InvalidInput("the input has no rows")
        if self._strict and self._refusals.count:
            raise InvalidInput(f"nothing was queued: {self._refusals.among(self.rows)}")
        labels = labels_for(self._overrides, self._urls, self._dedupe) | self._types.labels()
        if self._options.cache and not self._keyed:
            found = await self.look_up()
            self._to_run -= found.known
            labels[FILLING_LABEL] = msgspec.json.encode(self._filling(found.note)).decode()
        if self._max_rows is not None and self._to_run > self._max_rows:
            raise QuotaExceeded(
                f"the batch has {self._to_run:,} rows to run, and the owner's `max_pending_rows` "
                f"is {self._max_rows:,}, so it can never fit; split it, or ask for a higher quota"
            )
        options, rows = self._options, self._rows.digest.hexdigest()
        digest = f"{rows} {options.priority} {options.deadline or 0:.3f} {self._dedupe}"
        if options.cache:
            digest += f" {hashlib.sha256(options.cache.encode()).hexdigest()[:16]}"
        if self._keyed:
            batch, its_digest = self._keyed
        else:
            await self._packer.flush(self._pool, self._on_key)
            batch, its_digest = await self._staged.publish(digest, labels)
        if its_digest not in (digest, rows):  # format 1 kept a digest of the rows alone
            is_rows = not its_digest.startswith(rows)
            other = (
                "other rows or settings"
                if is_rows
                else "another priority, deadline, dedupe or cache"
            )
            raise KeyConflict(
                f"the key {options.key!r} belongs to {batch}, which has "
                f"{other if its_digest else 'no rows now'}; use another key, or delete that batch"
            )
        self._published = batch == self._staged.id
        return batch

    def _filling(self, note: str | None = None) -> Filling:
        labels = self._options.labels
        runs = tuple(labels[name] for name in (RUN_LABEL, JOB_LABEL) if name in labels)
        return Filling(self._request or {}, self._dedupe, runs, note or "")

    async def _take_chunks(self, leaving: int) -> None:
        while len(self._chunks) > leaving:
            items, preparing = self._chunks.popleft()
            rows, keys = (
                preparing.result() if preparing.done() else await asyncio.wrap_future(preparing)
            )
            while rows:
                parsed = [
                    (file, line, ParsedRow(*its) if its else None) for file, line, its in rows
                ]
                for (row, found), key in zip(self._rows.number(parsed), keys, strict=True):
                    self._add(row, found, key)
                items = items[len(rows) :]
                rows, keys = self._prepare(items)

    def _add(self, row: Row, parsed: ParsedRow, key: SortKey | None) -> None:
        self._watch(row.line, parsed)
        self._urls.add(parsed.url)
        queue = parsed.refusal or self._queue_for(row, parsed.model)
        if isinstance(queue, Refusal):
            self._refusals.add(message := f"{place(row.file, row.line)}: {queue}")
            self._on_refusal(message)
        if self._keyed or (self._strict and self._refusals.count):
            return  # this upload will not be published
        if isinstance(queue, Refusal):
            self._packer.add(None, row, record_for(row, queue, attempts=0))
        else:
            assert key
            self._to_run += 1
            if self._request is None and self._options.cache:
                self._request = request_digests(row.body)
            self._packer.add(queue, row, key)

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


def overrides_of(asked: RowOptions) -> dict[str, Any]:
    """The request fields that these options set on every row."""
    form = (asked.schema, asked.choices, asked.confidence, asked.show_schema)
    return checked_overrides(with_schema(asked.overrides, *form), asked.model)


def checked_overrides(given: Mapping[str, Any] | None, model: str | None = None) -> dict[str, Any]:
    overrides = fields_in_overrides(given) | ({"model": model} if model else {})
    try:
        check_fields(overrides)
    except Refusal as refusal:
        raise InvalidInput(f"cannot set this on every row: {refusal}") from None
    return overrides
