"""Reading an output file back as records, as far as it holds them. It has no requests."""

import base64
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, groupby, pairwise
from typing import Any

import msgspec

from batchmill.inputs import cells, extension_of, values_in
from batchmill.outputs.delimited import unguarded
from batchmill.outputs.lines import OWN_KINDS, confidence_column
from batchmill.protocol import (
    Completion,
    InvalidInput,
    RawChoice,
    RowError,
    StoredResult,
    Usage,
    Vectors,
    fields_in,
    lowest_confidence,
    result_of,
)
from batchmill.store import NEVER_RAN

Json = dict[str, Any]

_NEEDED = ("line", "custom_id", "error")


def records_in(address: str) -> Iterator[StoredResult]:
    """From JSON lines in OpenAI's format, or a table that `results` or a program wrote."""
    return records_of(values_in(address), address)


def records_of(values: Iterable[tuple[int, Json]], address: str) -> Iterator[StoredResult]:
    unique, is_parquet = count(), extension_of(address) == ".parquet"

    def row_of(item: tuple[int, Json]) -> object:
        value = item[1]
        is_table = "error_code" in value
        return (value.get("line"), value.get("custom_id")) if is_table else next(unique)

    for index, (_, group) in enumerate(groupby(values, row_of)):
        (line, first), *others = group
        try:
            if "error_code" in first:
                if lacking := next((n for n in _NEEDED if n not in first), None):
                    raise ValueError(f"it has no column `{lacking}`; write it without --columns")
                lines = [first, *(value for _, value in others)]
                read = _of_program if ("error_code", "calls") in pairwise(first) else _of_table
                record = read(index, lines if is_parquet else list(map(unguarded, lines)))
            elif "response" in first:
                record = _of_line(index, first)
            else:
                raise ValueError("it has no column `error_code`, and no key `response`")
            fields = msgspec.to_builtins(record, builtin_types=[bytes])
            result_of(record := msgspec.convert(fields, StoredResult))  # checks its types
        except (
            LookupError,
            OverflowError,
            TypeError,
            ValueError,
            AttributeError,
            struct.error,
        ) as error:
            lack = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise InvalidInput(
                f"{address}, line {line}, is not a result that `run` or `results` writes: {lack}"
            ) from None
        yield record


def _of_line(index: int, line: Json) -> StoredResult:
    response, extra = line["response"] or {}, line.get("batchmill") or {}
    body = response.get("body") or {}
    metadata = msgspec.json.encode(extra.get("metadata"))
    origin = ("", index, extra.get("line", index + 1), line["custom_id"], metadata)
    attempts, file = extra.get("attempts", 1), extra.get("file", "")
    if failure := line.get("error") or body.get("error"):
        error = _error(failure.get("code") or "unknown", failure["message"], failure.get("param"))
        return StoredResult(*origin, attempts, error=error, file=file)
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
    return StoredResult(*origin, attempts, completion, retry_error=kept, file=file)


def _error(code: str, message: str, param: str | None = None) -> RowError:
    """A table does not say which status a row failed with, but having one shows that it ran."""
    never_ran = any(code == each.code for each in NEVER_RAN.values())
    return RowError(code, message, param, None if never_ran else 400)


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


def _of_table(index: int, whole_lines: list[Json]) -> StoredResult:
    """The input's and the answer's columns lie between ours, and may have names like them."""
    names = list(whole_lines[0])
    own = OWN_KINDS.keys() - set(names[names.index("custom_id") + 1 : names.index("choice")])
    lines = [{name: line[name] for name in own & line.keys()} for line in whole_lines]
    first = lines[0]
    answered = _confidence_in(whole_lines[0], first.get("content"))
    own |= {*answered, *map(confidence_column, answered)}
    given = {name: cell for name, cell in whole_lines[0].items() if name not in own}
    metadata = msgspec.json.encode(given)
    origin = ("", index, _whole(first["line"]), str(first["custom_id"]), metadata)
    file = first.get("file") or ""
    if first["error_code"]:
        return StoredResult(
            *origin, 1, error=_error(first["error_code"], first["error"]), file=file
        )
    usage = _usage_in(lines)
    pairs = zip(lines, whole_lines, strict=True)
    choices = [_of_cells(line, whole) for line, whole in pairs if line.get("finish_reason")]
    vectors = [_unless_text(line["embedding"]) for line in lines if line.get("embedding")]
    ranking = [
        {
            "index": _whole(line["choice"]),
            "document": {"text": line["document"]},
            "relevance_score": float(line["relevance_score"]),
        }
        for line in lines
        if line.get("relevance_score") not in (None, "")
    ]
    flags = sorted({flag for line in lines for flag in _flags(line)})
    raw = [line["raw"] or "" for line in lines if "raw" in line and choices]
    return StoredResult(
        *origin, 1, _completion(choices, vectors, ranking, usage, flags, raw), file=file
    )


def _of_program(index: int, lines: list[Json]) -> StoredResult:
    """Nothing tells the input's columns from the returned ones, so all of them are the answer."""
    first, names = lines[0], list(lines[0])
    start = names.index("custom_id") + 1
    columns = [name for name in names[start : names.index("error")] if name != "flags"]
    file = "file" in names[:start] and first["file"]
    about: Json = {"calls": _whole(first["calls"])}
    choices, error, completion = [], None, None
    if first["error_code"]:
        about = {name: first[name] for name in columns if first[name] not in (None, "")} | about
        error = _error(first["error_code"], first["error"])
    else:
        for number, line in enumerate(lines):
            content = msgspec.json.format(msgspec.json.encode({n: line[n] for n in columns}))
            choice = {"index": number, "message": {"content": content.decode()}}
            choices.append(choice | {"flags": _flags(line), "finish_reason": "returned"})
        completion = _completion(choices, [], [], _usage_in(lines), _flags(first), [])
    origin = ("", index, _whole(first["line"]), str(first["custom_id"]), msgspec.json.encode(about))
    return StoredResult(*origin, 1, completion, error, file=file or "")


def _usage_in(lines: list[Json]) -> Usage:
    return Usage(*(sum(_whole(x.get(n) or 0) for x in lines) for n in Usage.__struct_fields__))


def _of_cells(line: Json, whole: Json) -> Json:
    message = {name: line.get(name) or None for name in ("content", "reasoning")}
    message["tool_calls"] = _unless_text(line.get("tool_calls") or [])
    choice: Json = {"index": _whole(line["choice"]), "message": message, "flags": _flags(line)}
    choice["finish_reason"] = line["finish_reason"]
    if "schema_mismatch" in choice["flags"] and line.get("error"):
        choice["mismatch"] = line["error"]
    measured = _confidence_in(whole, message["content"])
    return choice | ({"confidence": measured} if measured else {})


def _confidence_in(line: Json, content: Any) -> dict[str, float]:
    measured: dict[str, float] = {}
    for field in fields_in(content or "").keys() & line.keys():
        with suppress(KeyError, ValueError):  # a field of the schema may only have such a name
            share = float(cells.text_of(line[confidence_column(field)]).replace(",", "."))
            measured |= {field: share} if 0 <= share <= 1 else {}
    return measured


def _whole(cell: Any) -> int:
    """pandas writes 3.0 in a column that has empty cells."""
    return int(float(cell))


def _flags(line: Json) -> list[str]:
    return [flag for flag in (line.get("flags") or "").split(",") if flag]


def _unless_text(cell: Any) -> Any:
    return msgspec.json.decode(cell) if isinstance(cell, str) else cell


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
