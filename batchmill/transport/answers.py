"""Direct answers. Each is a batch of one row that goes first, and lives only while it is read."""

import asyncio
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.follow import status_of
from batchmill.protocol import (
    BatchmillError,
    BatchSpec,
    Delta,
    QueueOptions,
    QueueUnavailable,
    RowOptions,
    ServiceError,
    StoredResult,
    over_quota,
)
from batchmill.store import (
    BatchState,
    Connection,
    Fleet,
    Opened,
    StagedBatch,
    batches,
    deltas,
    fleet,
    read_parcel,
    renewing,
)
from batchmill.submit import Submission

ALIVE_SECONDS = 30  # how long a row outlives a reader that died
POLL_SECONDS = 1.0  # a published message can be lost
CALLS_AT_ONCE = 6  # to Redis for one owner, which leaves other owners some of the pool
NO_SERVICE_SECONDS = 20  # enough for a router to be replaced
_LOST = "the replica was lost part of the way through this answer; ask again"


class Piece(Struct, frozen=True, omit_defaults=True):
    """The deltas add up to the record, which is in the last piece."""

    deltas: list[Delta] = []
    opened: Opened | None = None  # with the first deltas
    record: StoredResult | None = None
    waiting: str | None = None  # why the row has not begun


class Answers:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._woken: dict[str, asyncio.Event] = {}
        self._read_at: dict[str, float] = {}
        self._listening: list[asyncio.Task[None]] = []
        self._deleting: set[asyncio.Task[None]] = set()
        self._serving: tuple[float, Fleet] | None = None
        self._reading_fleet = asyncio.Lock()
        self._turns = defaultdict[str, asyncio.Semaphore](partial(asyncio.Semaphore, CALLS_AT_ONCE))

    async def ask(
        self, request: Mapping[str, Any] | str, owner: str, streamed: bool
    ) -> AsyncGenerator[Piece, None]:
        connection, turn = self._connection, self._turns[owner]
        self._listening = self._listening or [
            asyncio.create_task(connection.listen(channel, self._wake))
            for channel in (deltas.CHANNEL, "ended")
        ]
        options = QueueOptions(
            owner=owner, deadline=ALIVE_SECONDS, kind="streamed" if streamed else "direct"
        )
        submission = Submission(partial(StagedBatch, connection), BatchSpec(RowOptions(), options))
        self._woken[batch := submission.id] = asyncio.Event()
        self._read_at[batch] = time.monotonic()

        async def keep_alive() -> None:
            """Reading does it too, unless the caller is slow or its owner's turns are behind."""
            if time.monotonic() - self._read_at[batch] > ALIVE_SECONDS / 3:
                self._read_at[batch] = time.monotonic()
                await deltas.read(connection, batch, 0, ALIVE_SECONDS, count=0)

        try:
            with renewing(keep_alive, ALIVE_SECONDS):
                async with turn, submission:
                    await submission.add([request])
                    await submission.publish()
                async for piece in self._follow(batch, streamed, turn):
                    yield piece
        finally:
            del self._woken[batch], self._read_at[batch]
            self._deleting.add(deleting := asyncio.create_task(self._delete(batch, turn)))
            deleting.add_done_callback(self._deleting.discard)

    async def close(self) -> None:
        for task in self._listening:
            task.cancel()
        if tasks := {*self._listening, *self._deleting}:
            await asyncio.wait(tasks, timeout=2)

    async def _follow(
        self, batch: str, streamed: bool, turn: asyncio.Semaphore
    ) -> AsyncGenerator[Piece, None]:
        sent, read, woken = _SentSoFar(), 0, self._woken[batch]
        wait = _WaitForReplica(self._connection, batch)
        while True:
            woken.clear()
            async with turn:
                self._read_at[batch] = time.monotonic()
                progress = await deltas.read(self._connection, batch, read, ALIVE_SECONDS)
            read += len(progress.written)
            if progress.written:
                new = _joined([delta for each in progress.written for delta in each.deltas])
                yield sent.note(Piece(new, progress.written[0].opened))
                if len(progress.written) == deltas.WRITES_PER_READ:
                    continue
            if progress.state == "completed":
                async with turn:
                    (record,) = (await read_parcel(self._connection, batch, 0)).records
                yield sent.rest_of(record) if streamed else Piece(record=_unplaced(record))
                return
            if progress.state != "running":
                raise _failure(progress.state)
            try:
                async with asyncio.timeout(POLL_SECONDS):
                    await woken.wait()
            except TimeoutError:
                if not progress.is_held and (why := await wait.new_reason(await self._fleet())):
                    yield Piece(waiting=why)

    async def _fleet(self) -> Fleet:
        """One reading serves all who wait."""
        async with self._reading_fleet:
            if not self._serving or time.monotonic() - self._serving[0] > POLL_SECONDS:
                self._serving = time.monotonic(), await fleet.read(self._connection)
            return self._serving[1]

    def _wake(self, batch: str) -> None:
        if woken := self._woken.get(batch):
            woken.set()

    async def _delete(self, batch: str, turn: asyncio.Semaphore) -> None:
        with suppress(QueueUnavailable):  # then it expires by itself
            async with turn:
                await batches.delete(self._connection, batch)


def _failure(state: str) -> BatchmillError:
    if state == "tokens":
        return over_quota("tokens_per_day")
    if state == "lost":
        return ServiceError(_LOST)
    return ServiceError("the service could not finish this answer; see its log, and ask again")


class _WaitForReplica:
    """A batch waits for as long as it takes. A caller is told when that has become pointless."""

    def __init__(self, connection: Connection, batch: str) -> None:
        self._connection = connection
        self._batch = batch
        self._stored: BatchState | None = None
        self._failed_before: set[str] | None = None
        self._served_at = time.monotonic()
        self._reason: str | None = None

    async def new_reason(self, serving: Fleet) -> str | None:
        self._stored = self._stored or await batches.describe_one(self._connection, self._batch)
        status = status_of(self._stored, serving)
        models = {serving.names.get(name) for name in status.models}
        replicas = [replica for replica in serving.replicas if replica.model in models]
        failed = {r.id: r.failure for r in replicas if r.state == "failed"}
        if self._failed_before is None:
            self._failed_before = set(failed)
        if not any(replica.state == "ready" for replica in replicas):
            for id in failed.keys() - self._failed_before:
                raise ServiceError(failed[id])
        if None not in models:
            self._served_at = time.monotonic()
        elif time.monotonic() - self._served_at > NO_SERVICE_SECONDS:
            raise ServiceError(status.waiting)
        before, self._reason = self._reason, status.waiting
        return status.waiting if status.waiting != before else None


class _Said(Struct, frozen=True):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = []


class _SaidChoice(Struct, frozen=True):
    """Decoding into this skips the log probabilities, which can be most of a result."""

    index: int
    message: _Said | None = None
    text: str | None = None


class _SaidChoices(Struct, frozen=True):
    choices: list[_SaidChoice] = []


class _SentSoFar:
    """Lengths and checksums, which take no more memory as an answer grows."""

    def __init__(self) -> None:
        self._opened: Opened | None = None
        self._texts: dict[tuple[int, str], tuple[int, int]] = defaultdict(lambda: (0, 0))
        self._calls: dict[int, list[str]] = defaultdict(list)

    def note(self, piece: Piece) -> Piece:
        self._opened = self._opened or piece.opened
        for delta in piece.deltas:
            for field in ("reasoning", "content"):
                length, crc = self._texts[delta.index, field]
                text = getattr(delta, field) or ""
                self._texts[delta.index, field] = length + len(text), zlib.crc32(text.encode(), crc)
            self._calls[delta.index] += [call["id"] for call in delta.tool_calls]
        return piece

    def rest_of(self, record: StoredResult) -> Piece:
        if record.completion is None:
            return Piece(record=_unplaced(record))
        opened = msgspec.json.decode(record.completion.body, type=Opened)
        if self._opened not in (None, opened):
            raise ServiceError(_LOST)
        rest = []
        for choice in msgspec.json.decode(record.completion.body, type=_SaidChoices).choices:
            said = choice.message or _Said(choice.text)
            for field in ("reasoning", "content"):
                whole = getattr(said, field) or ""
                length, crc = self._texts[choice.index, field]
                _check(zlib.crc32(whole[:length].encode()) == crc)
                if whole[length:]:
                    rest.append(replace(Delta(choice.index), **{field: whole[length:]}))
            ids = self._calls[choice.index]
            _check([call["id"] for call in said.tool_calls[: len(ids)]] == ids)
            rest += [Delta(choice.index, tool_calls=[c]) for c in said.tool_calls[len(ids) :]]
        return Piece(rest, None if self._opened else opened, record)


def _check(agrees: bool) -> None:
    if not agrees:
        raise ServiceError("the finished answer differs from what was streamed; ask for it whole")


def _unplaced(record: StoredResult) -> StoredResult:
    if record.error is None:
        return record
    error = replace(record.error, message=record.error.message.removeprefix("line 1: "))
    return replace(record, error=error)


def _joined(found: list[Delta]) -> list[Delta]:
    """A reader that has fallen behind gets fewer and longer deltas."""
    joined = []
    by_choice = sorted(found, key=lambda delta: delta.index)
    for (index, has_content, has_reasoning), run in groupby(by_choice, _kind_of):
        if has_content:
            joined.append(Delta(index, content="".join(each.content or "" for each in run)))
        elif has_reasoning:
            joined.append(Delta(index, reasoning="".join(each.reasoning or "" for each in run)))
        else:
            joined += run
    return joined


def _kind_of(delta: Delta) -> tuple[int, bool, bool]:
    return delta.index, delta.content is not None, delta.reasoning is not None
