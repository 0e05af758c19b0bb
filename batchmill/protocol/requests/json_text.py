"""A row as JSON text: within the limits, and without what Python writes that JSON lacks."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from batchmill.protocol.errors import Refusal
from batchmill.protocol.requests.limits import check_counts, check_json, check_value

T = TypeVar("T")

MAX_UNREAD_ID_BYTES = 4096

_SURROGATE = re.compile("[\ud800-\udfff]")
_STRING = re.compile(r'("(?:[^"\\]++|\\.)*+"?)', re.DOTALL)


def json_of(row: object) -> str:
    """A line of JSON, or a program's own row as one. Raises `Refusal` past a limit."""
    if isinstance(row, str):
        check_counts(characters=len(row))
        text = row.strip().removeprefix("\ufeff")  # files joined with `cat` keep these marks
    else:
        row = dict(row) if isinstance(row, Mapping) else row
        check_value(row)
        try:
            # Unlike msgspec, json refuses bytes instead of turning them into something else.
            text = json.dumps(row, ensure_ascii=False)
        except (TypeError, ValueError) as error:
            raise Refusal(f"the row cannot be written as JSON: {error}") from error
    check_json(text)
    return text


def id_of_unread(row: object, names: Sequence[str]) -> str | None:
    """The id of a row that is past a limit, under the first of these keys that it has."""
    with suppress(ValueError, RecursionError):
        found = [row.get(name) for name in names] if isinstance(row, Mapping) else []
        if isinstance(row, str):
            # Unlike a dict, a struct skips the other keys without building them.
            keys = {f"key{at}": name for at, name in enumerate(names)}
            ids = msgspec.defstruct("Ids", [(k, str | int | None, None) for k in keys], rename=keys)
            found = list(msgspec.structs.astuple(msgspec.json.decode(row, type=ids)))
        for each in found:
            if type(each) in (str, int) and 0 < len(str(each).encode()) <= MAX_UNREAD_ID_BYTES:
                return str(each)
    return None


def decode_with_gaps(decode: Callable[[str], T], text: str) -> tuple[T, str]:
    """The value and its JSON. NaN, which pandas puts in a gap, is null; an infinity is text."""
    try:
        return decode(text), text
    except msgspec.DecodeError:
        if "NaN" not in text and "Infinity" not in text:
            raise
    parts = _STRING.split(text)
    parts[::2] = (
        part.replace("NaN", "null").replace("-Infinity", '"-inf"').replace("Infinity", '"inf"')
        for part in parts[::2]
    )
    text = "".join(parts)
    check_json(text)
    return decode(text), text


def without_surrogates(row: object) -> tuple[str, Refusal] | None:
    """For a row with a lone surrogate: JSON that still gives its id and metadata, and why not."""
    try:
        if isinstance(row, str):
            # Unescaped, a surrogate stands for a byte of another encoding, and `encode` raises.
            row = json.loads(row.strip().encode())
        text = json.dumps(dict(row), ensure_ascii=False) if isinstance(row, Mapping) else ""
    except (TypeError, ValueError, RecursionError):
        return None
    if not (found := _SURROGATE.search(text)):
        return None
    return _SURROGATE.sub("\ufffd", text), Refusal(
        f"the row has the lone surrogate \\u{ord(found[0]):04x}, which is half of a character, "
        "as when text is cut inside an emoji; remove it"
    )
