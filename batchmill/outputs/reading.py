"""Reading an output file back as records, as far as it holds them. It has no requests."""

import base64
import struct
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

import msgspec

from batchmill.inputs import cells, values_in
from batchmill.outputs.lines import confidence_column
from batchmill.outputs.table import FIRST, LAST
from batchmill.protocol import (
    Completion,
    InvalidInput,
    RawChoice,
    Record,
    RowError,
    Usage,
    Vectors,
    lowest_confidence,
    result_of,
)

Json = dict[str, Any]

_OWN_COLUMNS = {*FIRST, *LAST}
_CONFIDENCE = confidence_column("")


def records_in(address: str) -> Iterator[Record]:
    """From JSON lines in OpenAI's format, or a table that `results` wrote."""
    unique, line = count(), 0

    def row_of(item: tuple[int, Json]) -> object:
        value = item[1]
        is_table = "error_code" in value
        return (value.get("line"), value.get("custom_id")) if is_table else next(unique)

    try:
        for index, (_, group) in enumerate(groupby(values_in(address), row_of)):
            (line, first), *others = group
            if "error_code" in first:
                record = _of_table(index, [first, *(value for _, value in others)])
            else:
                record = _of_line(index, first)
            result_of(record := msgspec.convert(_fields(record), Record))
            yield record
    except (KeyError, TypeError, ValueError, AttributeError, struct.error) as error:
        lack = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise InvalidInput(
            f"{address}, line {line}, is not a result that `run` or `results` writes: {lack}"
        ) from None


def _fields(record: Record) -> Any:
    """To have its types checked."""
    return msgspec.to_builtins(record, builtin_types=[bytes])


def _of_line(index: int, line: Json) -> Record:
    response, extra = line["response"] or {}, line.get("batchmill") or {}
    body = response.get("body") or {}
    metadata = msgspec.json.encode(extra.get("metadata"))
    origin = ("", index, extra.get("line", index + 1), line["custom_id"], metadata)
    attempts, file = extra.get("attempts", 1), extra.get("file", "")
    if failure := line.get("error") or body.get("error"):
        error = RowError(failure.get("code") or "unknown", failure["message"], failure.get("param"))
        return Record(*origin, attempts, error=error, file=file)
    used = body.get("usage") or {}
    read, wrote = ("input", "output") if "input_tokens" in used else ("prompt", "completion")
    usage = Usage(
        used.get(f"{read}_tokens", 0),
        (used.get(f"{read}_tokens_details") or {}).get("cached_tokens", 0),
        used.get(f"{wrote}_tokens", 0),
        (used.get(f"{wrote}_tokens_details") or {}).get("reasoning_tokens", 0),
    )
    choices = [_of_response(body)] if "output" in body else body.get("choices", [])
    vectors = [each["embedding"] for each in body.get("data", ())]
    ranking, flags = body.get("results", []), extra.get("flags", [])
    completion = _completion(choices, vectors, ranking, usage, flags, extra.get("raw", []))
    kept = RowError("", extra["retry_error"]) if "retry_error" in extra else None
    return Record(*origin, attempts, completion, retry_error=kept, file=file)


def _of_response(response: Json) -> Json:
    def text_of(kind: str) -> str | None:
        items = (item for item in response["output"] if item["type"] == kind)
        return "".join(p.get("text", "") for item in items for p in item.get("content", ())) or None

    calls = [
        {"function": {"name": item["name"], "arguments": item["arguments"]}}
        for item in response["output"]
        if item["type"] == "function_call"
    ]
    said = {"content": text_of("message"), "reasoning": text_of("reasoning"), "tool_calls": calls}
    ending = "length" if response["status"] == "incomplete" else "tool_calls" if calls else "stop"
    own: Json = {name: response[name] for name in ("flags", "confidence") if name in response}
    return {"index": 0, "message": said, "finish_reason": ending, **own}


def _of_table(index: int, lines: list[Json]) -> Record:
    first = lines[0]
    given = {name: cell for name, cell in first.items() if name not in _OWN_COLUMNS}
    origin = (
        "",
        index,
        int(first["line"]),
        str(first["custom_id"]),
        msgspec.json.encode(_plain(given)),
    )
    file = first.get("file") or ""
    if first["error_code"]:
        return Record(*origin, 1, error=RowError(first["error_code"], first["error"]), file=file)
    usage = Usage(*(sum(int(x.get(n) or 0) for x in lines) for n in Usage.__struct_fields__))
    choices = [_of_cells(line) for line in lines if line.get("finish_reason")]
    vectors = [_unless_text(line["embedding"]) for line in lines if line.get("embedding")]
    ranking = [
        {
            "index": int(line["choice"]),
            "document": {"text": line["document"]},
            "relevance_score": float(line["relevance_score"]),
        }
        for line in lines
        if line.get("relevance_score") not in (None, "")
    ]
    flags = sorted({flag for line in lines for flag in _flags(line)})
    raw = [line["raw"] or "" for line in lines if "raw" in line and choices]
    return Record(*origin, 1, _completion(choices, vectors, ranking, usage, flags, raw), file=file)


def _of_cells(line: Json) -> Json:
    message = {name: line.get(name) or None for name in ("content", "reasoning")}
    message["tool_calls"] = _unless_text(line.get("tool_calls") or [])
    choice = {"index": int(line["choice"]), "message": message, "flags": _flags(line)}
    measured = {}
    for name, cell in line.items():
        if name.endswith(_CONFIDENCE) and (field := name.removesuffix(_CONFIDENCE)) in line:
            share = cells.text_of(cell)
            if share[:1].isdigit() and share.replace("e-", "").replace(".", "", 1).isdigit():
                measured[field] = min(float(share), 1)
    choice["finish_reason"] = line["finish_reason"]
    return choice | ({"confidence": measured} if measured else {})


def _flags(line: Json) -> list[str]:
    return [flag for flag in (line.get("flags") or "").split(",") if flag]


def _unless_text(cell: Any) -> Any:
    return msgspec.json.decode(cell) if isinstance(cell, str) else cell


def _plain(value: object) -> Any:
    return msgspec.json.decode(cells.text_of(value))


def _completion(
    choices: list[Json],
    vectors: list[Any],
    ranking: list[Json],
    usage: Usage,
    flags: list[str],
    raw: list[str],
) -> Completion:
    shown = [{name: each[name] for name in each.keys() - {"logprobs"}} for each in choices]
    packed = [
        base64.b64decode(v) if isinstance(v, str) else struct.pack(f"<{len(v)}f", *v)
        for v in vectors
    ]
    return Completion(
        msgspec.json.encode({"choices": shown, "results": ranking}),
        usage,
        tuple(flags),
        tuple(RawChoice([], text, "") for text in raw),
        vectors=Vectors(packed) if packed else None,
        confidence=min((s for s in map(lowest_confidence, choices) if s is not None), default=None),
    )
