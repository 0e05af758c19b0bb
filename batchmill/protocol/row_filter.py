"""Choosing some of a batch's rows: to read, to write, to browse or to run again."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.protocol.errors import InvalidInput, excerpt
from batchmill.protocol.results.facets import FAILED_ROW, KINDS, UNFINISHED, facets_of
from batchmill.protocol.results.labels import label_of, labels_of
from batchmill.protocol.results.result import FLAGS, result_of
from batchmill.protocol.stored import Row, StoredResult

FAILED = "failed"  # among flags, it stands for the rows that have an error
MAX_FACETS = 16  # in one filter
# No index has these: a cell of the input, any field of the answer, and a confidence below P.
_READ_KINDS = ("column", "answer", "doubt")


class RowFilter(Struct, frozen=True, omit_defaults=True):
    """The rows that have every facet in `where`, and the `text` in any letter case.

    With `flags` or `confidence_below`, they must also have one of those flags, or be that doubtful.
    `line` and `file` are a place in the input, which all the calls of a program's row share.
    """

    where: tuple[str, ...] = ()
    text: str = ""
    flags: tuple[str, ...] = ()
    confidence_below: float | None = None
    line: int | None = None
    file: str | None = None

    def __post_init__(self) -> None:
        if len(self.where) > MAX_FACETS:
            raise InvalidInput(f"`where` can have at most {MAX_FACETS} facets")
        for facet in self.where:
            _check_facet(facet)
        if not isinstance(self.text, str):
            raise InvalidInput(f"`text` must be a string, and not a {type(self.text).__name__}")
        for flag in self.flags:
            if flag not in (*FLAGS, FAILED):
                raise InvalidInput(f"{flag!r} is not one of {', '.join(FLAGS)} or {FAILED}")
        below = self.confidence_below
        if below is not None and (
            isinstance(below, bool) or not (isinstance(below, int | float) and 0 < below <= 1)
        ):
            raise InvalidInput(
                f"a confidence is above 0 and at most 1, such as 0.8, and not {below!r}"
            )

    @classmethod
    def of(
        cls,
        where: str | Iterable[str] | None = None,
        text: str | None = None,
        confidence_below: float | None = None,
        flags: str | Iterable[str] | None = None,
    ) -> "RowFilter | None":
        """None if nothing is asked for. A `where` with no facet in it is every row."""
        wanted = cls(_several(where), text or "", _several(flags), confidence_below)
        return None if wanted == cls() and where is None else wanted

    @property
    def indexed(self) -> list[str]:
        return [facet for facet in self.where if facet.partition(":")[0] not in _READ_KINDS]

    def matches(self, row: Row | None, record: StoredResult | None) -> bool:
        """Only `text`, `line` and `file` need the row."""
        if row and (self.line not in (None, row.line) or self.file not in (None, row.file)):
            return False
        if self.where and not all(_has(f, row, record) for f in {*self.where} - {*_facets(record)}):
            return False
        if (self.flags or self.confidence_below) and not (record and self._singles_out(record)):
            return False
        wanted = self.text.casefold()
        return not (wanted and row) or any(wanted in t.casefold() for t in _texts(row, record))

    def choices_in(self, record: StoredResult) -> tuple[int, ...]:
        """Those of a matching result's choices that it is chosen for. None of them means all."""
        if record.completion is None:
            return ()
        flags = {*self.flags, *(f[5:] for f in self.where if f.startswith("flag:"))}
        choices = msgspec.json.decode(record.completion.body).get("choices", ())
        chosen = tuple(
            choice["index"]
            for choice in choices
            if not flags.isdisjoint(choice["flags"]) or self._doubts(lowest_confidence(choice))
        )
        return chosen if len(chosen) < len(choices) else ()

    def _singles_out(self, record: StoredResult) -> bool:
        if (completion := record.completion) is None:
            return FAILED in self.flags
        return any(f in self.flags for f in completion.flags) or self._doubts(completion.confidence)

    def _doubts(self, confidence: float | None) -> bool:
        return confidence is not None and confidence < (self.confidence_below or 0)


def lowest_confidence(choice: Mapping[str, Any]) -> float | None:
    """None if it was not asked for. A value that the answer never got to counts as 0."""
    if "confidence" not in choice:
        return None
    return min((share or 0.0 for share in choice["confidence"].values()), default=1.0)


def _several(given: str | Iterable[str] | None) -> tuple[str, ...]:
    if isinstance(given, Mapping) or not isinstance(given, Iterable | None):
        raise InvalidInput(f'give a list, such as ["flag:truncated"], and not {given!r}')
    return (given,) if isinstance(given, str) else tuple(given or ())


def _check_facet(facet: object) -> None:
    kind, _, name = str(facet).partition(":")
    is_known = {
        "state": name in ("succeeded", "failed", "unfinished", "escalated"),
        "flag": name in FLAGS,
        **dict.fromkeys(("label", "column", "answer"), "=" in name),
        "doubt": bool(re.fullmatch(r"[^=]*=(0|1|0\.[0-9]+)", name)),
    }
    if not (isinstance(facet, str) and name and is_known.get(kind, kind in KINDS)):
        raise InvalidInput(
            f"{excerpt(str(facet))!r} is not a facet, such as flag:truncated, state:failed or "
            "label:answer=spam; a batch's summary lists those that it has"
        )


def _has(facet: str, row: Row | None, record: StoredResult | None) -> bool:
    kind, _, rest = facet.partition(":")
    name, _, value = rest.partition("=")
    if kind == "column":
        cells = msgspec.json.decode(either.metadata) if (either := record or row) else None
        return (
            label_of(cells.get(name) if isinstance(cells, dict) else None).casefold()
            == value.casefold()
        )
    result = result_of(record) if record and kind in _READ_KINDS else None
    if kind == "doubt":
        return ((result and result.confidence.get(name)) or 0) < float(value)
    return kind == "answer" and labels_of(result).get(name, "").casefold() == value.casefold()


def _facets(record: StoredResult | None) -> list[str]:
    """The error that a reader is given for a row that never ran does not make it a failed one."""
    facets = facets_of(record)
    if record and record.error and record.error.status_code is None:
        return [UNFINISHED if facet == FAILED_ROW else facet for facet in facets]
    return facets


def _texts(row: Row, record: StoredResult | None) -> Iterator[str]:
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
