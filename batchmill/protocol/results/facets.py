"""Facets: the names by which a batch's rows are counted and chosen, such as `flag:truncated`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.protocol.requests.schemas import WHOLE_ANSWER
from batchmill.protocol.stored import NO_LABEL, Completion, StoredResult

SUCCEEDED, FAILED_ROW, UNFINISHED = "state:succeeded", "state:failed", "state:unfinished"
ESCALATED = "state:escalated"
KINDS = ("state", "flag", "error", "finish", "tokens", "confidence", "label")
MAX_LABEL_FIELDS = 16
MAX_LABEL_CHARACTERS = 200


class _Ending(Struct, gc=False):
    finish_reason: str | None = None


class _Endings(Struct, gc=False):
    choices: list[_Ending] = []


_endings_in = msgspec.json.Decoder(_Endings).decode


def facets_of(record: StoredResult | None) -> list[str]:
    """A row has a facet if any of its choices has it. These names are stored."""
    if record is None:
        return [UNFINISHED]
    if (completion := record.completion) is None:
        return [FAILED_ROW, f"error:{record.error.code if record.error else ''}"]
    facets = [SUCCEEDED, *[f"flag:{flag}" for flag in completion.flags]]
    if record.first:
        facets.append(ESCALATED)
    if choices := _endings_in(completion.body).choices:
        facets += {f"finish:{choice.finish_reason}" for choice in choices}
        # Its usage also has the tokens of beams and drafts that were discarded.
        written = sum([len(raw.token_ids) for raw in completion.raw])
        length = (written or completion.usage.completion_tokens) // len(choices)
        facets.append(f"tokens:{1 << length.bit_length() >> 1}")
    if completion.confidence is not None:
        facets.append(f"confidence:0.{min(int(completion.confidence * 10), 9)}")
    if completion.closed:
        facets += {f"label:{name}={value}" for name, value in labels_in(completion)}
    return facets


def labels_in(completion: Completion) -> Iterator[tuple[str, str]]:
    """The values of its `closed` fields, as text."""
    for choice in msgspec.json.decode(completion.body)["choices"]:
        if NO_LABEL.isdisjoint(choice.get("flags", ())):
            answer = fields_in(choice.get("message", {}).get("content") or choice.get("text") or "")
            for name in completion.closed:
                if name in answer and len(name + answer[name]) <= MAX_LABEL_CHARACTERS:
                    yield name, answer[name]


def fields_in(answer: str) -> dict[str, str]:
    """An answer that is no object has one field."""
    value: Any = answer.strip()
    with suppress(msgspec.DecodeError, RecursionError):
        value = msgspec.json.decode(answer)
    if not isinstance(value, dict):  # the choices 3.1 and 3.10 differ
        return {WHOLE_ANSWER: value if isinstance(value, str) else answer.strip()}
    return {
        name: each if isinstance(each, str) else msgspec.json.encode(each).decode()
        for name, each in value.items()
        if not isinstance(each, dict | list)
    }
