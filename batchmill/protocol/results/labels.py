"""Answers and cells as the labels that are compared. The empty text is no label."""

import hashlib
import re
import unicodedata
from contextlib import suppress
from typing import Any

import msgspec

from batchmill.protocol.requests.schemas import WHOLE_ANSWER
from batchmill.protocol.results.facets import MAX_LABEL_CHARACTERS, fields_in
from batchmill.protocol.results.result import Result
from batchmill.protocol.stored import NO_LABEL

_WHOLE_NUMBER = re.compile(r"-?\d+\.0")  # pandas writes 3.0 in a column that has empty cells


def label_of(cell: Any) -> str:
    """Of a JSON value. A long one ends in a digest of the whole."""
    if cell is None:
        return ""
    text = cell.strip() if isinstance(cell, str) else msgspec.json.encode(cell).decode()
    text = unicodedata.normalize("NFC", text)
    if len(text) > MAX_LABEL_CHARACTERS:
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
        return f"{text[: MAX_LABEL_CHARACTERS - 13]}…{digest}"
    return text[:-2] if _WHOLE_NUMBER.fullmatch(text) else text


def labels_of(result: Result | None) -> dict[str, str]:
    """Each field of its first choice. An answer that was cut or does not fit has none."""
    if not (result and result.content and NO_LABEL.isdisjoint(result.choices[0].flags)):
        return {}
    with suppress(msgspec.DecodeError, RecursionError):
        fields = msgspec.json.decode(result.content, type=dict[str, Any])
        return {name: label_of(value) for name, value in fields.items()}
    return {WHOLE_ANSWER: label_of(fields_in(result.content).get(WHOLE_ANSWER))}
