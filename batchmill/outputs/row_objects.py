"""A row beside its result, as the HTTP API shows it to a reader: in brief, or whole."""

from typing import Any

import msgspec
from msgspec import Raw

from batchmill.outputs.raw_text import parts_of
from batchmill.protocol import Choice, Row, StoredResult, Usage, overlay, result_of

BRIEF_CHARACTERS = 240
HEAD, TAIL = 45, 100  # characters of a long prompt
NUMBERS_SHOWN = 8  # of a vector


def brief_row(id: str, row: Row, record: StoredResult | None) -> dict[str, Any]:
    completion = record.completion if record else None
    first = next(iter(result_of(record).choices), None) if record and completion else None
    return {
        "id": id,
        "object": "batch.row",
        "custom_id": row.custom_id,
        "line": row.line,
        "file": row.file or None,
        "state": "succeeded" if completion else "failed" if record else "unfinished",
        "awaits_retry": record is not None and record is row.earlier,
        "asked": _ends_of(_asked(row)),
        "answer": _cut(_answer(record, first)) if record and completion else None,
        "finish_reason": first.finish_reason if first else None,
        "flags": completion.flags if completion else (),
        "confidence": completion.confidence if completion else None,
        "usage": completion.usage if completion else None,
        "error": record.error if record else None,
        "retry_error": record.retry_error if record else None,
    }


def whole_row(id: str, row: Row, record: StoredResult | None) -> dict[str, Any]:
    found: dict[str, Any] = brief_row(id, row, record) | {
        "request": _request(row) or None,
        "metadata": Raw(row.metadata),
        "attempts": record.attempts if record else 0,
        "choices": [],
        "embeddings": [],
        "ranking": [],
    }
    if not (record and record.completion):
        return found
    result, raw = result_of(record), [each.text for each in record.completion.raw]
    return found | {
        "choices": [_choice(each, raw[at : at + 1]) for at, each in enumerate(result.choices)],
        "embeddings": [{"size": len(v), "start": v[:NUMBERS_SHOWN]} for v in result.embeddings],
        "ranking": (result.body or {}).get("results", []),
    }


def usage_object(usage: Usage) -> dict[str, Any]:
    """As in OpenAI's object for a batch."""
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _choice(choice: Choice, raw: list[str]) -> dict[str, Any]:
    return {
        "index": choice.index,
        "content": choice.content,
        "reasoning": choice.reasoning,
        "tool_calls": choice.tool_calls,
        "finish_reason": choice.finish_reason,
        "flags": choice.flags,
        "mismatch": choice.mismatch,
        "confidence": choice.confidence,
        "raw": parts_of(raw[0], choice) if raw else None,
    }


def _request(row: Row) -> dict[str, Any]:
    if not row.body:
        return {}
    return overlay(msgspec.json.decode(row.body), msgspec.json.decode(row.changes))


def _asked(row: Row) -> str:
    """The last thing that was said to the model, or without a request, the row's own data."""
    request = msgspec.json.decode(row.body or b"{}")
    messages = request.get("messages")
    last = messages[-1] if isinstance(messages, list) and messages else None
    said = last.get("content") if isinstance(last, dict) else None
    asked = said or next((request[n] for n in ("prompt", "query", "input") if request.get(n)), None)
    return _text(asked or msgspec.json.decode(row.metadata))


def _text(value: object) -> str:
    if isinstance(value, dict):
        if value.get("type") in ("text", "image_url"):
            return _text(value.get("text", "[image]"))
        return " · ".join(f"{name}: {_text(each)}" for name, each in value.items())
    if isinstance(value, list):
        return " ".join(map(_text, value[:BRIEF_CHARACTERS]))
    return "" if value is None else str(value)


def _answer(record: StoredResult, first: Choice | None) -> str:
    if first:
        calls = (call["function"] for call in first.tool_calls)
        return first.content or " ".join(f"{c['name']}({c['arguments']})" for c in calls)
    result = result_of(record)
    if vectors := result.embeddings:
        return f"{len(vectors):,} \N{MULTIPLICATION SIGN} {len(vectors[0]):,} numbers"
    ranking = (result.body or {}).get("results", [])
    return _text([best["document"]["text"] for best in ranking[:1]])


def _ends_of(prompt: str) -> str:
    """Prompts from one template often differ only at their end."""
    return prompt if len(prompt) <= HEAD + TAIL + 3 else f"{prompt[:HEAD]} … {prompt[-TAIL:]}"


def _cut(text: str) -> str:
    return text if len(text) <= BRIEF_CHARACTERS else f"{text[: BRIEF_CHARACTERS - 1]}…"
