"""Putting rows whose prompts start alike next to each other, so that vLLM's cache has the start.

Equal text gives equal tokens, so this needs no tokenizer.
"""

import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

BLOCK_BYTES = 64  # about the 16 tokens that vLLM caches at a time
_HASH = "I"
_HASH_BYTES = array(_HASH).itemsize
NO_LIMIT = 1 << 31  # above any that a request can state
_NOTHING = -1  # what the first and the last row share with the outside
_BEFORE_TURNS = ("tools", "chat_template_kwargs", "prompt", "prompt_token_ids", "input", "query")

_RANK = struct.Struct(">I?Q")

_encode = msgspec.json.Encoder(order="sorted").encode


# A row's `prefix_key`, a hash of its request if it may share or reuse an answer, and its
# `expected_tokens`.
SortKey = tuple[bytes, bytes | None, int]
# The rows that have one request, which are most often a single row: their `prefix_key`, where the
# first of them is kept, their number, and their `expected_tokens`.
Run = tuple[bytes, int, int, int]
# Runs that share more with each other than with any other, after the start of their keys that
# runs outside the group share.
PrefixGroup = tuple[bytes, list[Run]]


def expected_tokens(request: dict[str, Any]) -> int:
    for name in ("max_completion_tokens", "max_tokens"):
        if (limit := request.get(name)) is not None:
            return int(limit)
    return NO_LIMIT


def prefix_key(request: dict[str, Any]) -> bytes:
    """A hash for each whole block of the prompt's text. Keys start alike as prompts do."""
    text = b"\0".join(_pieces(request))
    ends = range(BLOCK_BYTES, len(text) + 1, BLOCK_BYTES)
    return array(_HASH, [zlib.crc32(text[end - BLOCK_BYTES : end]) for end in ends]).tobytes()


def _pieces(request: dict[str, Any]) -> list[bytes]:
    """The prompt's parts, in the order that most templates render them."""
    messages = request.get("messages") or []
    opening = bool(messages) and messages[0]["role"] in ("system", "developer")
    wanted = request.get("response_format")
    is_shown = request.get("show_schema", bool(wanted)) and bool(messages)
    pieces = [_encode(wanted or request.get("structured_outputs"))] if is_shown else []
    pieces += _message(messages[0]) if opening else []
    if not request.keys().isdisjoint(_BEFORE_TURNS):
        pieces += [_encode(request[field]) for field in _BEFORE_TURNS if request.get(field)]
    for message in messages[opening:]:
        pieces += _message(message)
    return pieces


def _message(message: dict[str, Any]) -> list[bytes]:
    pieces = [message["role"].encode()]
    content = message.get("content") or ""
    if isinstance(content, str):
        pieces.append(content.encode())
    else:
        pieces += [_encode(p) if p.get("text") is None else p["text"].encode() for p in content]
    if calls := message.get("tool_calls"):
        pieces.append(_encode(calls))
    return pieces


def shared_blocks(one: bytes, other: bytes, block_bytes: int = _HASH_BYTES) -> int:
    """How many blocks two keys or prompts start with in common."""
    if one[:block_bytes] != other[:block_bytes]:
        return 0
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return (size * 8 - difference.bit_length()) // (8 * block_bytes)


def groups(runs: Iterable[Run], max_rows: int) -> Iterator[PrefixGroup]:
    """Split runs, sorted by key, into the largest groups of one run or at most `max_rows` rows."""
    source = iter(runs)
    window: list[Run] = []
    links: list[int] = []  # the blocks that each run of the window shares with the one before
    while True:
        for run in islice(source, 2 * max_rows + 1 - len(window)):
            links.append(shared_blocks(window[-1][0], run[0]) if window else _NOTHING)
            window.append(run)
        is_last = len(window) <= 2 * max_rows
        links += [_NOTHING] * is_last
        at, stop = 0, len(window) - (0 if is_last else max_rows)
        while at < stop:
            end = at + 1 if links[at + 1] <= 0 else _group_end(window, links, at, max_rows)
            outer = links[at] if links[at] > links[end] else links[end]
            yield window[at][0][: outer * _HASH_BYTES] if outer > 0 else b"", window[at:end]
            at = end
        if is_last:
            return
        del window[:at], links[:at]


def _group_end(runs: list[Run], links: list[int], start: int, max_rows: int) -> int:
    """After the most runs from `start` that are linked more weakly at both ends than within."""
    end, weakest, outside = start + 1, links[start + 1], links[start]
    rows, at = runs[start][2], end
    while weakest > outside and weakest > 0 and at + 1 < len(links):
        if (rows := rows + runs[at][2]) > max_rows:
            break
        if links[at := at + 1] < weakest:
            end, weakest = at, links[at]
    return end


def branch_ranks(branches: Iterable[tuple[bytes, int]]) -> Iterator[tuple[bytes, bytes]]:
    """Give each outer prefix a rank to sort its groups by, before `group_rank`.

    They come sorted, each with the most tokens of any row under it. Among the groups and branches
    that hang from one prefix, the longest goes first, and every branch stays in one piece.
    """
    above: list[tuple[bytes, bytes]] = []
    for number, (prefix, tokens) in enumerate(branches):
        while above and not prefix.startswith(above[-1][0]):
            above.pop()
        parent = above[-1][1] if above else b""
        above.append((prefix, parent + _RANK.pack(NO_LIMIT - tokens, True, number)))
        yield above[-1]


def group_rank(first: int, tokens: int) -> bytes:
    return _RANK.pack(NO_LIMIT - tokens, False, first)
