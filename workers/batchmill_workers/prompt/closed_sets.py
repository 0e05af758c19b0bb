"""The fields of an answer whose confidence can be measured, and how their values are spelled."""

import bisect
import json
import re
from typing import Any

from msgspec import Struct

from batchmill.protocol import MAX_LABEL_FIELDS, WHOLE_ANSWER, ChatRequest, Refusal, SchemaWalk
from batchmill_workers.json_grammar import spellings_of

END = b"\0"  # after a whole value, so that no spelling starts another

_BEFORE_VALUE = re.compile(rb"[\s:]*")
_WHOLE_VALUE = re.compile(rb'"(?:[^"\\]|\\.)*+"|[^"\s,}\0]++(?=[\s,}\0])', re.DOTALL)


class ClosedSet(Struct, frozen=True):
    spellings: list[bytes]  # sorted, and each with `END`
    is_json: bool

    def spelled(self, written: bytes) -> bytes:
        """The part of a spelling that a text has got to, from where the value may start."""
        if not self.is_json:
            value, end, _ = written.lstrip().partition(END)
            return value + end
        rest = _BEFORE_VALUE.sub(b"", written, count=1)
        return whole[0] + END if (whole := _WHOLE_VALUE.match(rest)) else rest

    def starting_with(self, start: bytes) -> range:
        """The places of the spellings that start so. UTF-8 has no byte 255."""
        return range(*(bisect.bisect_left(self.spellings, at) for at in (start, start + b"\xff")))


class ClosedFields(Struct, frozen=True):
    sets: dict[str, ClosedSet]
    in_object: bool  # or else the only set is the whole answer's


def closed_fields(request: ChatRequest) -> ClosedFields:
    """Raises `Refusal` if there is none."""
    wanted = request.structure
    if wanted and wanted.choice:
        spellings = sorted({text.encode().lstrip() + END for text in wanted.choice})
        return ClosedFields({WHOLE_ANSWER: ClosedSet(spellings, is_json=False)}, in_object=False)
    walk = _walk(wanted.json if wanted else None)
    if not (found := walk.closed_sets()):
        raise Refusal(
            "`return_confidence` needs a list of choices, or a schema with a top-level field that"
            " is an enum, a boolean or a whole number between two bounds",
            param="return_confidence",
        )
    sets = {name: ClosedSet(_spellings(values), is_json=True) for name, values in found.items()}
    return ClosedFields(sets, in_object=bool(walk.fields(walk.root)))


def closed_names(request: ChatRequest) -> tuple[str, ...]:
    """The first few such fields, if the answer has any."""
    if (wanted := request.structure) is None or wanted.choice:
        return (WHOLE_ANSWER,) if wanted else ()
    return tuple(_walk(wanted.json).closed_sets())[:MAX_LABEL_FIELDS]


def asks_for_labels(request: ChatRequest) -> bool:
    """Whether every field of the answer is a closed set, and nothing calls for a sample."""
    wanted = request.structure
    if not wanted or request.temperature is not None or request.n > 1 or request.callable_tools:
        return False
    return bool(wanted.choice) or (walk := _walk(wanted.json)).is_closed(walk.root)


def _walk(schema: Any) -> SchemaWalk:
    return SchemaWalk(json.loads(schema) if isinstance(schema, str) else schema)


def _spellings(values: list[Any]) -> list[bytes]:
    texts = (text for value in values for text in spellings_of(value))
    return sorted({text.encode(errors="backslashreplace") + END for text in texts})
