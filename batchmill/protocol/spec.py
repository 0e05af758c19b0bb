"""What a batch is asked to be. Python, the commands and the HTTP API all build these structs."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from batchmill.protocol.errors import InvalidInput

DEFAULT_OWNER = "default"
MAX_PRIORITY = 1_000_000
MAX_DEADLINE_SECONDS = 366 * 86400
MAX_CACHE_NAME = 1024

Priority = Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)]
# A batch of any other kind than "listed" has one row, stays in Redis, and soon goes by itself. The
# caller of a "direct" or a "streamed" one is waiting, so its row goes before all others.
BatchKind = Literal["listed", "single", "direct", "streamed"]


class Options(Struct, frozen=True, kw_only=True):
    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        """Those of `given` that this struct has."""
        return cls(**{name: given[name] for name in cls.__struct_fields__ if name in given})


class ReadOptions(Options, frozen=True, kw_only=True):
    """How an input becomes rows. An upload stores these, so a new one needs a default."""

    prompt: str | None = None
    system: str | None = None
    embed: str | None = None
    id_column: str | None = None
    shorten: str | None = None
    encoding: str | None = None
    quoted: bool | None = None
    documents: bool = False
    limit: Annotated[int, Meta(ge=1, lt=1 << 53)] | None = None


class RowOptions(ReadOptions, frozen=True, kw_only=True):
    """What is asked of those rows."""

    model: str | None = None
    overrides: dict[str, Any] | None = None
    schema: Any = None
    choices: list[str] | None = None
    confidence: bool = False
    show_schema: bool | None = None
    dedupe: bool = True
    strict: bool = False


class QueueOptions(Options, frozen=True, kw_only=True):
    """How a batch is queued and kept."""

    owner: str = DEFAULT_OWNER
    priority: int = 0
    key: str | None = None
    deadline: float | None = None  # seconds from publishing
    cache: str | None = None
    kind: BatchKind = "listed"
    labels: dict[str, str] = {}  # notes for the program that submitted it

    def __post_init__(self) -> None:
        if not isinstance(self.owner, str) or not self.owner:
            raise InvalidInput("the owner must be a string that is not empty")
        if self.key is not None and not (isinstance(self.key, str) and 0 < len(self.key) <= 4096):
            raise InvalidInput("the key must be a string of 1 to 4,096 characters")
        check_priority(self.priority)
        if self.cache is not None:
            check_cache_name(self.cache)
        if self.deadline is not None and not (
            type(self.deadline) in (int, float) and 0 < self.deadline <= MAX_DEADLINE_SECONDS
        ):
            raise InvalidInput(
                "the deadline must be a number of seconds above 0, and at most a year"
            )


class Progress(Struct, frozen=True):
    """The rows of an open batch, as its program counts them. Each makes any number of calls."""

    rows: Annotated[int, Meta(ge=0, lt=1 << 40)] = 0  # that it knows of so far
    begun: Annotated[int, Meta(ge=0, lt=1 << 40)] = 0  # those that have ended included
    succeeded: Annotated[int, Meta(ge=0, lt=1 << 40)] = 0
    failed: Annotated[int, Meta(ge=0, lt=1 << 40)] = 0


class BatchSpec(Struct, frozen=True):
    rows: RowOptions
    queue: QueueOptions

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        return cls(RowOptions.among(given), QueueOptions.among(given))


def check_cache_name(name: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_CACHE_NAME and name.isprintable()):
        raise InvalidInput(
            f"the cache must be a name of 1 to {MAX_CACHE_NAME:,} printable characters, such as "
            '"labels"'
        )


def check_priority(priority: int) -> None:
    if type(priority) is not int or abs(priority) > MAX_PRIORITY:
        raise InvalidInput(
            f"the priority must be a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}"
        )
