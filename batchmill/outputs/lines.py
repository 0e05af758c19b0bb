"""One result as lines of a table: one for each choice, vector or ranked document."""

import pickle
from collections.abc import Iterator
from typing import Any

import msgspec

from batchmill.inputs import AnswerColumns, Kind, cells
from batchmill.outputs.kinds import VECTOR, kind_of
from batchmill.protocol import WHOLE_ANSWER, Choice, Completion, Record, result_of

OWN, INPUT, ANSWER, MEASURED = "own", "input", "answer", "measured"  # where a column comes from
# Our own columns that a table has only if one of its lines does.
OPTIONAL = {
    "file": "string",
    "content": "string",
    "document": "string",
    "relevance_score": "number",
    "raw": "string",
    "shared_answer": "boolean",
}

Cells = dict[str, Any]
Line = tuple[Cells, Cells, Cells]  # the answer's cells, their confidences, and our own
Shape = list[tuple[str, str, Kind]]  # the columns that a row adds to a table, with their kinds


def packed_lines(columns: AnswerColumns, raw: bool, with_input: bool, record: Record) -> bytes:
    """A row's input and lines, after their shape, which is all that a `TableBuilder` reads."""
    given = cells.decode(record.metadata) if with_input else None
    if not isinstance(given, dict):
        given = {} if given is None else {"metadata": given}
    lines = _lines_of(record, columns, raw)
    shape: Shape = [(INPUT, name, kind_of(cell)) for name, cell in given.items()]
    for answer, measured, own in lines:
        shape += [(ANSWER, n, kind_of(cell, columns.kinds[n])) for n, cell in answer.items()]
        shape += [(MEASURED, name, "number") for name in measured]
        shape += [(OWN, name, kind) for name, kind in OPTIONAL.items() if name in own]
        if "embedding" in own:
            shape.append((OWN, "embedding", f"{VECTOR}{len(own['embedding']) // 4}"))
    return msgspec.msgpack.encode((msgspec.msgpack.encode(shape), pickle.dumps((given, lines))))


def confidence_column(field: str) -> str:
    return f"{field}_confidence"


def _lines_of(record: Record, columns: AnswerColumns, raw: bool) -> list[Line]:
    place: Cells = {"line": record.line, "custom_id": record.custom_id}
    if record.file:
        place["file"] = record.file
    if record.error:
        return [({}, {}, place | {"error": record.error.message, "error_code": record.error.code})]
    completion = record.completion
    assert completion
    if completion.shared:
        place["shared_answer"] = True
    found = _generated(record, columns, raw) if completion.raw else _pooled(completion)
    lines = []
    for number, (answer, measured, own) in enumerate(found):
        # The prompt is counted once, so that each column adds up to the batch's total.
        own["prompt_tokens"] = 0 if number else completion.usage.prompt_tokens
        own["cached_tokens"] = 0 if number else completion.usage.cached_tokens
        lines.append((answer, measured, place | own))
    return lines


def _generated(record: Record, columns: AnswerColumns, raw: bool) -> Iterator[Line]:
    assert record.completion
    for choice, generated in zip(result_of(record).choices, record.completion.raw, strict=True):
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
        if raw:
            own["raw"] = generated.text
        measured = {confidence_column(name): share for name, share in choice.confidence.items()}
        yield _answer(choice, columns), measured, own


def _pooled(completion: Completion) -> Iterator[Line]:
    flags = {"flags": ",".join(completion.flags)}
    if completion.vectors:
        for index, vector in enumerate(completion.vectors.each):
            yield {}, {}, flags | {"choice": index, "embedding": vector}
        return
    for each in msgspec.json.decode(completion.body)["results"]:
        about = {"document": each["document"]["text"], "relevance_score": each["relevance_score"]}
        yield {}, {}, flags | {"choice": each["index"]} | about


def _answer(choice: Choice, columns: AnswerColumns) -> Cells:
    if not columns.kinds:
        return {}
    if not columns.is_json:
        return {WHOLE_ANSWER: None if "truncated" in choice.flags else choice.content}
    try:
        answer = cells.decode(choice.content or "")
    except (ValueError, RecursionError):  # its flags say why
        answer = None
    if not columns.in_object:
        return {WHOLE_ANSWER: answer}
    return {name: answer.get(name) for name in columns.kinds} if isinstance(answer, dict) else {}
