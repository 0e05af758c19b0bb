"""The work on a row that depends on no other row, and so can be done in any process."""

from typing import Any

import msgspec
from msgspec.structs import astuple

from batchmill.submit.chunks import CHUNK_BYTES
from batchmill.submit.ordering import SortKey, expected_tokens, prefix_key
from batchmill.submit.repeats import request_hash
from batchmill.submit.row_builder import parse_item

# Each row's file and line, with the fields of its `ParsedRow` unless it is blank; and for each that
# is not blank, its key unless it is refused. These are plain tuples, which pass between processes
# several times faster than objects.
Prepared = tuple[list[tuple[str, int | None, tuple[Any, ...] | None]], list[SortKey | None]]


def prepare(items: list[object], overrides: dict[str, Any], hashed: bool) -> Prepared:
    """It stops early if a template or the overrides make the rows large."""
    prepared: Prepared = ([], [])
    rows, keys = prepared
    size = 0
    for item in items:
        file, line, parsed = parse_item(item, overrides)
        rows.append((file, line, astuple(parsed) if parsed else None))
        if parsed:
            keys.append(None if parsed.refusal else sort_key(parsed.body, hashed))
            if (size := size + len(parsed.body) + len(parsed.metadata)) > 4 * CHUNK_BYTES:
                break
    return prepared


def sort_key(body: bytes, hashed: bool = True) -> SortKey:
    request = msgspec.json.decode(body)
    return prefix_key(request), request_hash(request) if hashed else None, expected_tokens(request)
