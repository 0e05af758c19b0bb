"""What is stored for a row and for its result.

These structs are the stored format, as MessagePack maps. A new field needs a default; any other
change needs a new `store.connection.FORMAT` and a migration. They never form a cycle, and the
garbage collector would take longer over them than decoding does.
"""

import operator
import secrets
from functools import partial
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from batchmill.protocol.errors import Refusal
from batchmill.protocol.identity import ModelIdentity

RowKind = Literal["generation", "embedding", "rerank"]
NO_LABEL = {"truncated", "schema_mismatch"}  # flags


class Usage(Struct, frozen=True, gc=False):
    """Token counts. Cached tokens are part of the prompt's, reasoning of the completion's."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens + self.completion_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.sub, astuple(self), astuple(other)))


class EngineSpeed(Struct, frozen=True, gc=False):
    """The seconds that a replica takes, as measured while it ran a batch."""

    token: float  # for each token that it reads or writes, once it is full
    context: float = 0  # on top, for each token that comes before one that it writes
    step: float = 0  # for each token of an answer that runs alone
    row: float = 0  # at least, for each row: what its own process needs beside the engine
    full: float = 1  # the share of the batch's tokens that ran while it was full
    gpus: int = 1


class RawChoice(Struct, frozen=True, gc=False):
    """One choice as the engine gave it, before stopping, parsing and sanitizing."""

    token_ids: list[int]
    text: str  # the tokens spelled out, for clients, which have no tokenizer
    ended_by: str  # "stop", "length" (max_tokens), "context" (max_model_len) or "repetition"
    reasoning_open: bool = False  # whether the prompt ended inside reasoning
    reasoning_tokens: int = 0


class Vectors(Struct, frozen=True, gc=False):
    each: list[bytes]  # little-endian float32
    as_base64: bool = False


class Completion(Struct, frozen=True, omit_defaults=True, gc=False):
    body: bytes  # the endpoint's object as JSON, but for `vectors`; of a response, the chat's
    usage: Usage
    flags: tuple[str, ...] = ()  # the sorted union over the choices
    raw: tuple[RawChoice, ...] = ()
    fingerprint: str = ""
    kept: Usage = Usage()  # the part of `usage` that came from earlier attempts
    shared: bool = False  # whether it is a copy of the answer to an identical row
    vectors: Vectors | None = None
    echo: bytes = b""  # for /v1/responses: the fields that repeat the request's, as JSON
    confidence: float | None = None  # the lowest of any field of any choice
    closed: tuple[str, ...] = ()  # the answer's fields that have a closed set of values
    reused: bool = False  # whether its tokens came from a cache
    # These are for the cache of its row, if that has one and lacks this answer.
    identity: ModelIdentity | None = None
    fixed: bool = False  # whether an equal request cannot have another answer

    @property
    def size(self) -> int:
        vectors = sum(map(len, self.vectors.each)) if self.vectors else 0
        return len(self.body) + len(self.echo) + vectors


class RowError(Struct, frozen=True, gc=False):
    """Why a row has no completion. `status_code` is None if the row never ran."""

    code: str
    message: str
    param: str | None = None
    status_code: int | None = None


class FirstAnswer(Struct, frozen=True, gc=False):
    """What the first model had said of a row that was escalated to `model`."""

    model: str
    labels: dict[str, str]  # by field
    confidence: float | None  # None if it gave no label


class StoredResult(Struct, frozen=True, omit_defaults=True, gc=False):
    """A row's one result: either `completion` or `error`."""

    id: str
    index: int
    line: int
    custom_id: str
    metadata: bytes
    attempts: int
    completion: Completion | None = None
    error: RowError | None = None
    retry_error: RowError | None = None  # why a retry left `completion` as it was
    file: str = ""  # as in the row
    exact: bytes = b""  # as in the row
    replica: str = ""  # that has its context, if it is a program's call
    first: FirstAnswer | None = None


class Row(Struct, frozen=True, omit_defaults=True, gc=False):
    index: int  # position in the batch, from 0 and without gaps
    line: int  # position in the input, from 1; blank lines count
    custom_id: str
    body: bytes  # the request as JSON; empty if the row was refused at submit
    metadata: bytes = b"null"  # JSON, byte for byte as it came
    changes: bytes = b"{}"  # the fields that retries have set, as JSON
    earlier: StoredResult | None = None  # the result that a retry replaces
    redo: tuple[int, ...] = ()  # the choices of `earlier` to run again; none means all
    file: str = ""  # the shard that it came from, if the input had several
    repeated: bool = False  # whether it may share an answer with a row that has the same body
    streamed: bool = False  # whether its caller reads the answer while it is written
    exact: bytes = b""  # JSON, of the columns whose values `metadata` holds only in part
    kind: RowKind = "generation"
    cache_key: bytes = b""  # its request's hash, and the number of its sample unless that is 0
    cached: Completion | None = None  # an answer whose tokens a replica has only to parse again
    conversation: int = 0  # if it is a program's call, the number of that program's row, from 1
    begun: bool = False  # whether that row has had an answer before
    first: FirstAnswer | None = None

    def result(self, id: str, attempts: int = 0, **outcome: Any) -> StoredResult:
        origin = (self.index, self.line, self.custom_id, self.metadata)
        return StoredResult(id, *origin, attempts, file=self.file, exact=self.exact, **outcome)


def place(file: str, line: int) -> str:
    return f"{file}, line {line}" if file else f"line {line}"


def record_for(row: Row, outcome: Completion | Refusal, attempts: int) -> StoredResult:
    attempts += row.earlier.attempts if row.earlier else 0
    result = partial(row.result, secrets.token_hex(12), attempts)
    wasted = Usage()
    if isinstance(outcome, Completion):
        if NO_LABEL.isdisjoint(outcome.flags) or not _has_first_label(row):
            return result(completion=outcome, first=row.first)
        wasted = Usage() if outcome.shared or outcome.reused else outcome.usage
        message = f"the larger model gave no label: {', '.join(outcome.flags)}"
        outcome = Refusal(message, code="generation_failed", status=422)
    error = RowError(
        outcome.code, f"{place(row.file, row.line)}: {outcome}", outcome.param, outcome.status
    )
    if row.earlier and (before := row.earlier.completion):
        kept = replace(before, usage=before.usage + wasted, kept=before.usage)
        return result(completion=kept, retry_error=error, first=row.earlier.first)
    return result(error=error)


def _has_first_label(row: Row) -> bool:
    """Whether it is being escalated, and has a label to lose."""
    return bool(row.first and row.first.labels and row.earlier and not row.earlier.first)
