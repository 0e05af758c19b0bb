"""What an input holds, as far as its name, its columns or its first line can tell."""

import re
from typing import Any

from batchmill.inputs import cells
from batchmill.inputs.files import JSON_LINES
from batchmill.inputs.request_columns import REQUEST_COLUMNS
from batchmill.protocol import WRAPPERS

TAB_SEPARATED = (".tsv", ".tab")
DELIMITED = (".csv", *TAB_SEPARATED)
_REQUEST_KEY = re.compile(
    rf'"(messages|prompt|prompt_token_ids|body)"|"({"|".join(WRAPPERS)})"\s*:\s*"?[\[{{]'
)


def is_delimited(extension: str, start: str, of_records: bool) -> bool:
    is_json = extension in (".json", *JSON_LINES) or start[0] in "[{"
    return extension in DELIMITED or (of_records and not is_json)


def has_only_prompts(columns: list[str]) -> bool:
    return "prompt" in columns and REQUEST_COLUMNS.isdisjoint(columns)


def spans_lines(extension: str, start: str) -> bool:
    if start in ("[", "{"):
        return True
    return (
        start[0] != "{" if extension == ".json" else start[0] == "[" and extension not in JSON_LINES
    )


def holds_requests(columns: list[str], first: dict[str, Any]) -> bool:
    """A column of plain text may have the name under which a provider keeps its request."""
    return not REQUEST_COLUMNS.isdisjoint(columns) or any(
        cells.text_of(first.get(name)).startswith(("[", "{")) for name in WRAPPERS
    )


def is_record(text: str) -> bool:
    return '":' in text and not _REQUEST_KEY.search(text)
