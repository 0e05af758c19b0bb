"""A row's result, as Python objects and as a line of OpenAI's batch output."""

from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from batchmill.protocol.errors import BatchmillError
from batchmill.protocol.results.answer_types import AnswerType, reason_in
from batchmill.protocol.results.bodies import body_of, body_text, numbers_of
from batchmill.protocol.stored import FirstAnswer, RowError, StoredResult, Usage

FLAGS = (
    "truncated",
    "unclosed_reasoning",
    "invalid_tool_call",
    "schema_mismatch",
    "sanitized",
    "repetition",
    "empty",
    "stray_markup",
    "input_shortened",
)


class Choice(Struct, frozen=True):
    """One of a row's `n` answers."""

    index: int
    message: dict[str, Any]
    finish_reason: str
    flags: tuple[str, ...] = ()
    logprobs: dict[str, Any] | None = None
    confidence: dict[str, float | None] = {}  # by field; None if the answer ended before it
    mismatch: str | None = None  # the reason for the flag `schema_mismatch`
    instance: Any = None  # what a class made of it, in a tuple of one; read `parsed`

    @property
    def parsed(self) -> Any:
        """The answer as the schema's type, or as plain JSON. None if it is cut or does not fit."""
        if self.instance or not self.is_whole:
            return self.instance[0] if self.instance else None
        try:
            return msgspec.json.decode(self.content or "")
        except (msgspec.DecodeError, RecursionError):
            return None

    @property
    def is_whole(self) -> bool:
        """Whether it has an answer that fits. A number that was cut short is still a number."""
        is_cut = "truncated" in self.flags and (self.content or "")[-1:].isdigit()
        return bool(self.content) and not is_cut and "schema_mismatch" not in self.flags

    @property
    def content(self) -> str | None:
        return self.message.get("content")

    @property
    def reasoning(self) -> str | None:
        return self.message.get("reasoning")

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.message.get("tool_calls") or []


class Result(Struct, frozen=True):
    """A completion or an error. The properties are those of the first choice."""

    custom_id: str
    line: int
    metadata: Any
    attempts: int
    error: RowError | None
    choices: list[Choice]
    flags: tuple[str, ...]
    usage: Usage
    body: dict[str, Any] | None  # the endpoint's whole object, such as a chat.completion
    file: str | None = None  # if the input had several
    shared: bool = False  # whether the answer was computed for an identical row
    embeddings: list[list[float]] = []  # one for each input
    schema: Any = None  # the type of `parsed`, if one was given
    reused: bool = False  # whether the answer came from a cache
    history: list[dict[str, Any]] = []  # from a program's `chat`: every message, and this reply
    first: FirstAnswer | None = None  # if the row was escalated

    @property
    def embedding(self) -> list[float] | None:
        return self.embeddings[0] if self.embeddings else None

    @property
    def confidence(self) -> dict[str, float | None]:
        return self.choices[0].confidence if self.choices else {}

    @property
    def parsed(self) -> Any:
        return self.choices[0].parsed if self.choices else None

    @property
    def mismatch(self) -> str | None:
        return self.choices[0].mismatch if self.choices else None

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, ready to append to a history. Raises RowFailed after an error."""
        if self.error:
            raise RowFailed(self)
        if not self.choices:
            raise BatchmillError("a result of embeddings or rerank has no message")
        return self.choices[0].message

    @property
    def content(self) -> str | None:
        return self.choices[0].content if self.choices else None

    @property
    def reasoning(self) -> str | None:
        return self.choices[0].reasoning if self.choices else None

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.choices[0].tool_calls if self.choices else []

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason if self.choices else None

    def __repr__(self) -> str:
        outcome = f"error={self.error.message!r}" if self.error else f"content={self.content!r}"
        if self.embeddings:
            outcome = f"embeddings={len(self.embeddings)} x {len(self.embeddings[0])}"
        return f"Result(custom_id={self.custom_id!r}, {outcome}, flags={self.flags!r})"


class Delta(Struct, frozen=True, omit_defaults=True):
    """A piece of a streamed answer. It has one of the last four fields."""

    index: int = 0  # of the choice
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = []  # whole ones
    result: Result | None = None  # in the last delta


class RowFailed(BatchmillError):
    """The row given to `generate` or `stream` ended in an error; `result` holds it."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.error.message if self.result.error else ""


def _choice_of(choice: dict[str, Any], judge: AnswerType | None) -> Choice:
    if "message" not in choice:  # a text completion
        choice = {**choice, "message": {"role": "assistant", "content": choice["text"]}}
    found = msgspec.convert(choice, Choice)
    if judge is None or not found.is_whole or found.tool_calls:
        return found
    try:
        return replace(found, instance=(judge.parse(found.content or ""),))
    except Exception as error:  # a class's own validators can raise anything
        flags = tuple(flag for flag in FLAGS if flag in (*found.flags, "schema_mismatch"))
        return replace(found, flags=flags, mismatch=reason_in(error))


def result_of(record: StoredResult, judge: AnswerType | None = None) -> Result:
    completion = record.completion
    stored = msgspec.json.decode(completion.body) if completion else {}
    choices = [_choice_of(choice, judge) for choice in stored.get("choices", ())]
    flags = completion.flags if completion else ()
    return Result(
        custom_id=record.custom_id,
        line=record.line,
        metadata=msgspec.json.decode(record.metadata),
        attempts=record.attempts,
        error=record.error,
        choices=choices,
        flags=tuple(sorted({*flags}.union(*(c.flags for c in choices)))) if judge else flags,
        usage=completion.usage if completion else Usage(),
        body=body_of(record, stored) if completion else None,
        file=record.file or None,
        shared=bool(completion and completion.shared),
        embeddings=numbers_of(completion.vectors) if completion and completion.vectors else [],
        schema=judge.kind if judge else None,
        reused=bool(completion and completion.reused),
        first=record.first,
    )


def output_line(record: StoredResult, raw: bool = False) -> bytes:
    completion, error = record.completion, record.error
    extra = {
        "line": record.line,
        "attempts": record.attempts,
        "flags": completion.flags if completion else (),
        "metadata": Raw(record.metadata),
    }
    if record.file:
        extra["file"] = record.file
    if completion and completion.shared:
        extra["shared"] = True
    if completion and completion.reused:
        extra["reused"] = True
    if record.retry_error:
        extra["retry_error"] = record.retry_error.message
    if raw:
        extra["raw"] = [choice.text for choice in completion.raw] if completion else []

    response, never_ran = None, None
    if completion:
        response = _response(record, 200, Raw(body_text(record)))
    elif error and error.status_code:
        kind = "invalid_request_error" if error.status_code < 500 else "server_error"
        about = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
        response = _response(record, error.status_code, {"error": about})
    elif error:
        never_ran = {"code": error.code, "message": error.message}
    line = {
        "id": f"batch_req_{record.id}",
        "custom_id": record.custom_id,
        "response": response,
        "error": never_ran,
        "batchmill": extra,
    }
    return msgspec.json.encode(line) + b"\n"


def _response(record: StoredResult, status_code: int, body: object) -> dict[str, object]:
    return {"status_code": status_code, "request_id": f"req_{record.id}", "body": body}
