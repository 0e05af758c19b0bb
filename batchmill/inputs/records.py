"""A record, as the columns that fill a template and as the JSON that becomes its metadata."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

import msgspec

from batchmill.inputs import cells
from batchmill.inputs.files import JSON_LINES
from batchmill.inputs.padding import Padded
from batchmill.protocol import (
    Refusal,
    check_json,
    check_value,
    decode_with_gaps,
    detached,
    excerpt,
    id_of_unread,
    json_of,
    without_surrogates,
)

_FIRST_COLUMN = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*\{\s*"[0-9]+"\s*:')


def record_in(value: object, id_column: str | None) -> tuple[dict[str, Any], bytes, Refusal | None]:
    """Its columns, its JSON, and why it cannot run. One that cannot be read has only its id."""
    whole = value.whole if isinstance(value, Padded) else value
    try:
        record, as_json = _read(whole)
        return value.shown if isinstance(value, Padded) else record, as_json, None
    except Refusal as refusal:
        problem = detached(refusal)
    except (TypeError, ValueError, RecursionError) as error:
        if mended := without_surrogates(whole):
            return *record_in(mended[0], id_column)[:2], mended[1]
        problem = Refusal(f"the row cannot be written as JSON: {excerpt(str(error), 300)}")
        if isinstance(error, msgspec.DecodeError):
            cause = f"{error}; each line must hold one whole JSON object"
            problem = Refusal(cause, code="invalid_json_line")
    is_too_large = problem.status == 413
    found = id_of_unread(whole, (id_column,)) if id_column and is_too_large else None
    return {id_column: found} if id_column and found else {}, b"null", problem


def id_from(cell: object) -> str:
    # One empty cell is enough for pandas to turn a column of whole numbers into floats.
    whole = isinstance(cell, float) and cell.is_integer()
    return cells.text_of(cell).removesuffix(".0" if whole else "")


def _read(value: object) -> tuple[dict[str, Any], bytes]:
    if isinstance(value, str):
        record, text = decode_with_gaps(cells.decode, json_of(value))
    else:
        check_value(dict(value) if isinstance(value, Mapping) else value)
        record = cells.plain(value)
        check_json(text := json.dumps(record, ensure_ascii=False))
    if not isinstance(record, dict):
        raise Refusal("a record must be an object, whose keys are its columns")
    if len(record) > cells.MAX_COLUMNS:
        raise Refusal(f"the row has over {cells.MAX_COLUMNS:,} columns", status=413)
    return record, text.encode()


def unless_columns(values: Iterator[tuple[int, str]], extension: str) -> Iterator[tuple[int, str]]:
    """The numbered values, unless the only one is a whole table, as pandas writes it by default."""
    first = list(islice(values, 2))
    if len(first) == 1 and _is_columns(first[0][1], extension):
        raise ValueError(
            "it is one object of whole columns, not a record for each row; in pandas, write it "
            'with to_json(orient="records"); if it is one record, put it in [ ] in a .json file'
        )
    return chain(first, values)


def _is_columns(text: str, extension: str) -> bool:
    try:
        check_json(text)
        columns = json.loads(text).values()
    except Refusal:
        return bool(_FIRST_COLUMN.match(text))
    except (ValueError, RecursionError):
        return False
    if extension in JSON_LINES:  # a shard may well hold one record, so only row numbers tell
        return bool(columns) and all(
            isinstance(each, dict) and "".join(each).isdigit() for each in columns
        )
    sizes = {len(each) if isinstance(each, dict | list) else 0 for each in columns}
    return len(sizes) == 1 and 0 not in sizes
