"""One result as lines of a table: one for each choice, vector or ranked document."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.inputs import AnswerColumns, Kind, cells
from batchmill.outputs.kinds import VECTOR, fitted, kind_of
from batchmill.protocol import (
    WHOLE_ANSWER,
    AnswerType,
    Choice,
    Completion,
    StoredResult,
    result_of,
    values_of,
)

OWN, INPUT, ANSWER, MEASURED = "own", "input", "answer", "measured"  # where a column comes from
PASSED_ON = "passed on"  # a program's copy of an input's cell, which alone makes no column
# Our own columns, which stand before and after the others.
FIRST = {"line": "integer", "file": "string", "custom_id": "string"}
LAST = {
    "choice": "integer",
    "content": "string",
    "reasoning": "string",
    "tool_calls": "string",
    "raw": "string",
    "finish_reason": "string",
    "embedding": VECTOR,
    "document": "string",
    "relevance_score": "number",
    "model": "string",
    "flags": "string",
    "error": "string",
    "error_code": "string",
    "calls": "integer",
    "prompt_tokens": "integer",
    "cached_tokens": "integer",
    "completion_tokens": "integer",
    "reasoning_tokens": "integer",
    "shared_answer": "boolean",
}
OWN_KINDS = FIRST | LAST
# Those that a table has only if its batch says so, or one of its lines has them.
OPTIONAL = ("file", "content", "document", "relevance_score", "model", "shared_answer")

Cells = dict[str, Any]
Line = tuple[Cells, Cells, Cells]  # the answer's cells, their confidences, and our own
AddedColumns = list[
    tuple[str, str, Kind]
]  # the columns that a row adds to a table, with their kinds


class TableForm(Struct, frozen=True):
    """What a table is to have."""

    columns: AnswerColumns
    typed: bool  # whether its columns have types, as Parquet's do, or are all text
    raw: bool = False
    with_input: bool = True
    judge: AnswerType | None = None
    max_columns: int | None = None
    chosen: tuple[str, ...] = ()  # the only columns to have, in their order
    of_program: bool = False


def packed_lines(form: TableForm, record: StoredResult) -> bytes:
    """A row's input and lines, after their columns, which are all that a `TableBuilder` reads."""
    return packed(form, record.metadata, record.exact, _lines_of(record, form), [])


def packed(
    form: TableForm, metadata: bytes, lossy: bytes, lines: list[Line], more: AddedColumns
) -> bytes:
    """`lossy` has the exact forms of some of the input's cells, and `more` a program's columns."""
    given = cells.decode(metadata) if form.with_input else None
    if not isinstance(given, dict):
        given = {} if given is None else {"metadata": given}
    exact = cells.decode(lossy) if given and form.typed and lossy else {}
    added: AddedColumns = [(INPUT, name, kind_of(cell)) for name, cell in given.items()]
    for _, measured, own in lines:
        added += [(MEASURED, name, "number") for name in measured]
        added += [(OWN, name, OWN_KINDS[name]) for name in OPTIONAL if name in own]
        if "embedding" in own:
            added.append((OWN, "embedding", f"{VECTOR}{len(own['embedding']) // 4}"))
    row = pickle.dumps((given, exact, lines))
    return msgspec.msgpack.encode((msgspec.msgpack.encode(added + more), row))


def confidence_column(field: str) -> str:
    return f"{field}_confidence"


def _lines_of(record: StoredResult, form: TableForm) -> list[Line]:
    place: Cells = {"line": record.line, "custom_id": record.custom_id}
    if record.file:
        place["file"] = record.file
    if record.error:
        return [({}, {}, place | {"error": record.error.message, "error_code": record.error.code})]
    completion = record.completion
    assert completion
    if completion.shared:
        place["shared_answer"] = True
    found = _generated(record, form) if completion.raw else _pooled(completion)
    # Tokens of beams and drafts that were discarded belong to no choice.
    discarded = completion.usage.completion_tokens - sum([len(r.token_ids) for r in completion.raw])
    lines = []
    for number, (answer, measured, own) in enumerate(found):
        # These and the prompt are counted once, so that each column adds up to the batch's total.
        own["prompt_tokens"] = 0 if number else completion.usage.prompt_tokens
        own["cached_tokens"] = 0 if number else completion.usage.cached_tokens
        if completion.raw and not number:
            own["completion_tokens"] += discarded
        lines.append((answer, measured, place | own))
    return lines


def _generated(record: StoredResult, form: TableForm) -> Iterator[Line]:
    assert record.completion
    result = result_of(record, form.judge)
    for choice, generated in zip(result.choices, record.completion.raw, strict=True):
        own: Cells = {
            "choice": choice.index,
            "content": choice.content,
            "reasoning": choice.reasoning,
            "tool_calls": cells.text_of(choice.tool_calls) if choice.tool_calls else None,
            "finish_reason": choice.finish_reason,
            "flags": ",".join(choice.flags),
            "completion_tokens": len(generated.token_ids),
            "reasoning_tokens": generated.reasoning_tokens,
        }
        if form.columns.escalated and result.body:
            own["model"] = result.body["model"]
        if form.raw:
            own["raw"] = generated.text
        measured = {confidence_column(name): share for name, share in choice.confidence.items()}
        answer, own["error"] = _answer(choice, form)
        yield answer, measured, own


def _pooled(completion: Completion) -> Iterator[Line]:
    flags = {"flags": ",".join(completion.flags)}
    if completion.vectors:
        for index, vector in enumerate(completion.vectors.each):
            yield {}, {}, flags | {"choice": index, "embedding": vector}
        return
    for each in msgspec.json.decode(completion.body)["results"]:
        about = {"document": each["document"]["text"], "relevance_score": each["relevance_score"]}
        yield {}, {}, flags | {"choice": each["index"]} | about


def _answer(choice: Choice, form: TableForm) -> tuple[Cells, str | None]:
    """Its cells, and why any are null. An answer that does not fit its schema gives none."""
    columns = form.columns
    if not (columns.kinds and choice.is_whole) or (
        not columns.is_json and "truncated" in choice.flags
    ):
        return {}, choice.mismatch
    if not columns.is_json:
        return {WHOLE_ANSWER: choice.content}, None
    try:
        answer = cells.decode(choice.content or "")
    except (ValueError, RecursionError):  # such as text beside a tool call
        return {}, None
    if choice.instance:
        with suppress(TypeError, ValueError, RecursionError):
            kind = columns.kinds if columns.in_object else columns.kinds[WHOLE_ANSWER]
            answer = _as_judged(answer, values_of(choice.parsed), kind)
    fields = (
        (answer if isinstance(answer, dict) else {})
        if columns.in_object
        else {WHOLE_ANSWER: answer}
    )
    found, problem = {}, None
    for name, kind in columns.kinds.items():
        try:
            found[name] = fitted(fields.get(name), kind) if form.typed else fields.get(name)
        except ValueError as error:
            problem = f"`{name}`: {error}; `content` has it"
    return found, problem


def _as_judged(written: Any, judged: Any, kind: Kind) -> Any:
    """What a class's validators made of each value, wherever its column can hold that."""
    if isinstance(kind, dict) and kind and isinstance(written, dict) and isinstance(judged, dict):
        return {
            name: _as_judged(value, judged.get(name, value), kind.get(name))
            for name, value in written.items()
        }
    are_lists = isinstance(written, list) and isinstance(judged, list)
    if isinstance(kind, list) and are_lists and len(written) == len(judged):
        return [_as_judged(one, other, kind[0]) for one, other in zip(written, judged, strict=True)]
    try:
        fitted(judged, kind)
    except ValueError:
        return written
    return judged
