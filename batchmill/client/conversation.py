"""The calls and the recorded steps of one row of a program."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr

from batchmill.inputs import Schema, type_in
from batchmill.protocol import (
    EMBEDDINGS_URL,
    MAX_ROW_CHARACTERS,
    RERANK_URL,
    AnswerType,
    InvalidInput,
    ParsedRow,
    Refusal,
    Result,
    Row,
    RowFailed,
    StoredResult,
    WrongState,
    excerpt,
    overlay,
    parse_row,
    record_for,
    result_of,
)
from batchmill.store import HASH_BYTES, STEP_IDENTITY, STEP_UNKNOWN, CacheReader, Segment, fleet
from batchmill.submit import MAX_MODELS, Hit, KnownCalls, PendingCall, default_id, request_hash
from batchmill.transport import CallExchange

MAX_STEP_BYTES = MAX_ROW_CHARACTERS // 2
SHOWN_ARGUMENTS = 2000  # characters that are stored with a step, for people to read


class RowCounts(Struct):
    begun: int = 0
    began_at: float = 0  # the latest
    without_call: int = 0  # of those that are open
    succeeded: int = 0
    failed: int = 0
    made: int = 0  # calls
    bytes: int = 0  # of those
    answered: int = 0


class Requests:
    """What the conversations of a batch share: its defaults, its cache and its counts."""

    def __init__(
        self,
        exchange: CallExchange,
        names: dict[str, str],
        defaults: Mapping[str, Any],
        dedupe: bool,
        check: Callable[[Row], object],
    ) -> None:
        self.exchange, self.names, self.check = exchange, names, check
        self.counts = RowCounts()
        self.cache: CacheReader | None = None
        self._defaults, self._dedupe = dict(defaults), dedupe
        self._used: set[str] = set()
        self._segments: list[Segment] = []
        self._known: dict[str | None, asyncio.Task[KnownCalls]] = {}

    async def use_cache(self, cache: CacheReader, tasks: asyncio.TaskGroup) -> None:
        """A failure to read it goes to `tasks`."""
        self.cache, self._tasks, self._segments = cache, tasks, await cache.segments()

    def parse(self, request: Mapping[str, Any]) -> tuple[ParsedRow, str]:
        """The request under the batch's defaults, and the name that it is queued for."""
        defaults, whole = self._defaults, dict(request)
        if defaults and isinstance(body := whole.get("body"), Mapping):
            if whole.get("url") in (EMBEDDINGS_URL, RERANK_URL):
                defaults = {"model": defaults["model"]} if "model" in defaults else {}
            whole["body"] = overlay(defaults, dict(body))
        elif defaults:
            whole = overlay(defaults, whole)
        parsed = parse_row(whole, {})
        assert parsed
        if isinstance(name := parsed.refusal or fleet.model_for(parsed.model, self.names), Refusal):
            raise name
        if name not in self._used and len(self._used) == MAX_MODELS:
            raise Refusal(f"a batch can name at most {MAX_MODELS} models", param="model")
        self._used.add(name)
        return parsed, name

    async def find(self, name: str | None, key: bytes) -> Hit | None:
        if not self._segments:
            return None
        if name not in self._known:
            self._known[name] = self._tasks.create_task(self._load(name))
        loading = self._known[name]
        known = loading.result() if loading.done() else await asyncio.shield(loading)
        return known.find(key, self._dedupe and name is not None)

    async def _load(self, name: str | None) -> KnownCalls:
        assert self.cache
        known = KnownCalls()
        identity = STEP_IDENTITY if name is None else await self.cache.identity(name)
        await known.load(self.cache, self._segments, identity)
        return known


class Conversation:
    """One row's calls. Each goes to the replica that had its last, which still has the prefix."""

    def __init__(self, requests: Requests, key: bytes, line: int, file: str) -> None:
        counts = requests.counts
        counts.begun, counts.began_at = counts.begun + 1, time.monotonic()
        counts.without_call += 1
        self._requests, self._key, self._file = requests, key, file
        self._number = counts.begun
        self._line = line or self._number
        self._made = 0
        self._equal: dict[bytes, int] = {}  # how often it has made each request
        self._replicas: dict[str, str] = {}  # by model
        self._has_called = self._has_answer = self._has_ended = False

    async def call(self, request: Mapping[str, Any], *, schema: Schema | None = None) -> Result:
        """Run any row that `submit` takes, or raise `RowFailed`. A type as `schema` judges it."""
        requests, counts = self._requests, self._requests.counts
        judge = schema if schema is None or isinstance(schema, AnswerType) else type_in(schema)
        row = self._next_row({})
        try:
            parsed, name = requests.parse(request)
            force_setattr(row, "body", parsed.body)
            force_setattr(row, "kind", parsed.kind)
            if requests.cache:
                self._set_key(row, request_hash(msgspec.json.decode(parsed.body)))
            if not (hit := await requests.find(name, row.cache_key)):
                requests.check(row)
        except Refusal as refusal:
            raise RowFailed(result_of(record_for(row, refusal, 0))) from None
        counts.made, counts.bytes = counts.made + 1, counts.bytes + len(row.body)
        self._count_as_called()
        model = requests.names.get(name, name)
        replica = self._replicas.get(model, "" if self._has_answer else None)
        force_setattr(row, "begun", self._has_answer)
        record = await self._result(name, row, hit, None, replica)
        counts.answered += 1
        if record.replica:  # after an answer from the cache, it has no context anywhere
            self._has_answer = True
            if (before := self._replicas.get(model)) and before != record.replica:
                requests.exchange.end(before, self._number)
            self._replicas[model] = record.replica
        if (result := result_of(record, judge)).error:
            raise RowFailed(result)
        return result

    async def step(
        self, name: str, arguments: bytes, compute: Callable[[], Awaitable[bytes]]
    ) -> bytes:
        """The JSON that the cache has for this step, or else what `compute` gives, once stored."""
        if not self._requests.cache:
            return await compute()
        shown = excerpt(arguments.decode(), SHOWN_ARGUMENTS)
        row = self._next_row({"step": excerpt(name)})
        asked = {"messages": [{"role": "user", "content": f"{excerpt(name)}({shown})"}]}
        force_setattr(row, "body", msgspec.json.encode(asked))
        digest = hashlib.sha256(msgspec.msgpack.encode((name, arguments))).digest()
        self._set_key(row, digest[:HASH_BYTES])
        if hit := await self._requests.find(None, row.cache_key):
            record = await self._result(None, row, hit)
            if not record.error or record.error.code != STEP_UNKNOWN.code:
                return _value_in(record)
        if len(value := await compute()) > MAX_STEP_BYTES:
            raise InvalidInput(
                f"the step {name} gave {len(value):,} bytes, and at most {MAX_STEP_BYTES:,} can be "
                "recorded; write them to a file, and return its path"
            )
        return _value_in(await self._result(None, row, None, value.decode()))

    def end(self, *, failed: bool = False) -> None:
        """Count the row, and give up its room in the replicas."""
        if self._has_ended:
            return
        self._has_ended = True
        self._count_as_called()
        self._requests.counts.failed += failed
        self._requests.counts.succeeded += not failed
        for replica in self._replicas.values():
            self._requests.exchange.end(replica, self._number)

    def _count_as_called(self) -> None:
        self._requests.counts.without_call -= not self._has_called
        self._has_called = True

    def _next_row(self, metadata: dict[str, object]) -> Row:
        if self._has_ended:
            raise WrongState("this row has ended, and can make no more calls")
        self._made += 1
        id = f"{default_id(self._file, self._line)}/{self._made}"
        about = msgspec.json.encode({"call": self._made} | metadata)
        return Row(0, self._line, id, b"", about, file=self._file, conversation=self._number)

    def _set_key(self, row: Row, request: bytes) -> None:
        """Rows advance in no fixed order, so a sample goes by its row, not by a count of all."""
        nth = self._equal[request] = self._equal.get(request, 0) + 1
        sample = hashlib.sha256(nth.to_bytes(8) + self._key).digest()[:8]
        force_setattr(row, "cache_key", request + sample)

    def _result(
        self,
        name: str | None,
        row: Row,
        hit: Hit | None,
        value: str | None = None,
        replica: str | None = None,
    ) -> asyncio.Future[StoredResult]:
        if hit:
            force_setattr(row, "cache_key", hit.key)
        result = asyncio.get_running_loop().create_future()
        self._requests.exchange.add(PendingCall(name, row, result, hit, value, replica))
        return result


def _value_in(record: StoredResult) -> bytes:
    if (result := result_of(record)).error:
        raise RowFailed(result)
    return (result.content or "").encode()
