"""A table of requests, whose other columns are its owner's own data."""

import difflib
from typing import Any

from batchmill.inputs.cells import folded
from batchmill.protocol import GENERATION_NAMES, WRAPPERS

REQUEST_COLUMNS = frozenset({"messages", "body", "prompt_token_ids"})
METADATA = "metadata"

_OF_A_LINE = frozenset({"custom_id", METADATA})
_OF_AN_ENVELOPE = frozenset({"body", "method", "url"})
# Data sets have columns of these names, and beside `messages` they could mean nothing else.
_USUALLY_DATA = frozenset(
    {"audio", "bad", "echo", "input", "input_ids", "priority", "prompt", "suffix"}
)
_TYPO = 0.88  # how alike two names are, if one is a mistake for the other


def own_columns(names: list[str]) -> list[str]:
    """A name that is nearly a request's field stays in the request, and is refused there."""
    data = _USUALLY_DATA if not REQUEST_COLUMNS.isdisjoint(names) else ()
    taken = _OF_A_LINE.union(() if data else WRAPPERS, _OF_AN_ENVELOPE if "body" in names else ())
    return [
        name
        for name in names
        if name in data
        or not (
            name in taken or difflib.get_close_matches(folded(name), GENERATION_NAMES, 1, _TYPO)
        )
    ]


def with_metadata(given: Any, own: dict[str, Any]) -> dict[str, Any]:
    """`given` is the cell of the column `metadata`."""
    if isinstance(given, dict) and own.keys().isdisjoint(given):
        return given | own
    return own if given is None else {METADATA: given} | own
