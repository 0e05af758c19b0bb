"""Facets: the names by which a batch's rows are counted and chosen, such as `flag:truncated`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.protocol.errors import InvalidInput, excerpt
from batchmill.protocol.records import Completion, Record, Row
from batchmill.protocol.result import FLAGS
from batchmill.protocol.schemas import WHOLE_ANSWER

SUCCEEDED, FAILED_ROW, UNFINISHED = "state:succeeded", "state:failed", "state:unfinished"
KINDS = ("state", "flag", "error", "finish", "tokens", "confidence", "label")
MAX_LABEL_FIELDS = 16
MAX_LABEL_CHARACTERS = 200
MAX_CHOSEN = 16  # facets in one filter
_NO_LABEL = {"truncated", "schema_mismatch"}


class _Ending(Struct, gc=False):
    finish_reason: str | None = None


class _Endings(Struct, gc=False):
    choices: list[_Ending] = []


_endings_in = msgspec.json.Decoder(_Endings).decode


def facets_of(record: Record | None) -> list[str]:
    """A row has a facet if any of its choices has it. These names are stored."""
    if record is None:
        return [UNFINISHED]
    if (completion := record.completion) is None:
        return [FAILED_ROW, f"error:{record.error.code if record.error else ''}"]
    facets = [SUCCEEDED, *[f"flag:{flag}" for flag in completion.flags]]
    if choices := _endings_in(completion.body).choices:
        facets += {f"finish:{choice.finish_reason}" for choice in choices}
        length = completion.usage.completion_tokens // len(choices)
        facets.append(f"tokens:{1 << length.bit_length() >> 1}")
    if completion.confidence is not None:
        facets.append(f"confidence:0.{min(int(completion.confidence * 10), 9)}")
    if completion.closed:
        facets += {f"label:{name}={value}" for name, value in labels_in(completion)}
    return facets


def labels_in(completion: Completion) -> Iterator[tuple[str, str]]:
    """The values of its `closed` fields, as text."""
    for choice in msgspec.json.decode(completion.body)["choices"]:
        if _NO_LABEL.isdisjoint(choice.get("flags", ())):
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


class RowFilter(Struct, frozen=True):
    """The rows that have every one of the facets, and the text in any letter case."""

    facets: tuple[str, ...] = ()
    text: str = ""

    def __post_init__(self) -> None:
        if len(self.facets) > MAX_CHOSEN:
            raise InvalidInput(f"`where` can have at most {MAX_CHOSEN} facets")
        for facet in self.facets:
            kind, _, name = facet.partition(":")
            if kind not in KINDS or not name or (kind == "flag" and name not in FLAGS):
                raise InvalidInput(
                    f"{excerpt(facet)!r} is not a facet, such as flag:truncated or state:failed; "
                    "a batch's summary lists those that it has"
                )

    @property
    def flags(self) -> list[str]:
        return [each.removeprefix("flag:") for each in self.facets if each.startswith("flag:")]

    def matches(self, row: Row, record: Record | None) -> bool:
        if self.facets and not set(self.facets).issubset(facets_of(record)):
            return False
        wanted = self.text.casefold()
        return not wanted or any(wanted in text.casefold() for text in _texts(row, record))


def _texts(row: Row, record: Record | None) -> Iterator[str]:
    yield row.custom_id
    yield from _strings(msgspec.json.decode(row.metadata))
    request = msgspec.json.decode(row.body or b"{}")
    yield from _strings([request.get(n) for n in ("prompt", "input", "query", "documents")])
    yield from _said(request.get("messages"))
    if record and record.error:
        yield record.error.message
    if record and record.completion:
        for choice in msgspec.json.decode(record.completion.body).get("choices", ()):
            yield from _said([choice.get("message") or choice])


def _said(value: object) -> Iterator[str]:
    """What messages say, without their roles, ids and images."""
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, str):
            yield each
        elif isinstance(each, dict):
            for name in ("content", "text", "reasoning", "tool_calls"):
                yield from _said(each.get(name))
            yield from _strings(each.get("function"))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
    elif value is not None:
        yield str(value)
