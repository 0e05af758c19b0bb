"""Putting rows whose prompts start alike next to each other, so that vLLM's cache has the start.

Equal text gives equal tokens, so this needs no tokenizer.
"""

import struct
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

BLOCK_BYTES = 64  # about the 16 tokens that vLLM caches at a time
_HASH = "I"
_HASH_BYTES = array(_HASH).itemsize
NO_LIMIT = 1 << 31  # above any that a request can state
_NOTHING = -1  # what the first and the last row share with the outside

_RANK = struct.Struct(">I?Q")

_encode = msgspec.json.Encoder(order="sorted").encode


class Run(msgspec.Struct, frozen=True, array_like=True):
    """The rows that have one request, which are most often a single row."""

    first: int  # its index
    rows: int
    tokens: int  # the most that an answer may have


class PrefixGroup(msgspec.Struct, frozen=True):
    """Rows that share more with each other than with any other row."""

    outer_prefix: bytes  # the start of their keys that rows outside the group share
    runs: list[Run]


def expected_tokens(request: dict[str, Any]) -> int:
    return int(request.get("max_completion_tokens", request.get("max_tokens", NO_LIMIT)))


def prefix_key(request: dict[str, Any]) -> bytes:
    """A hash for each whole block of the prompt's text. Keys start alike as prompts do."""
    text = b"\0".join(_pieces(request))
    ends = range(BLOCK_BYTES, len(text) + 1, BLOCK_BYTES)
    return array(_HASH, [zlib.crc32(text[end - BLOCK_BYTES : end]) for end in ends]).tobytes()


def _pieces(request: dict[str, Any]) -> Iterator[bytes]:
    """The prompt's parts, in the order that most templates render them."""
    messages = request.get("messages") or []
    opening = int(bool(messages) and messages[0]["role"] in ("system", "developer"))
    for message in messages[:opening]:
        yield from _message(message)
    for field in ("tools", "chat_template_kwargs", "prompt", "prompt_token_ids"):
        if value := request.get(field):
            yield _encode(value)
    for message in messages[opening:]:
        yield from _message(message)


def _message(message: dict[str, Any]) -> Iterator[bytes]:
    yield message["role"].encode()
    content = message.get("content") or ""
    for part in [{"text": content}] if isinstance(content, str) else content:
        text = part.get("text")
        yield text.encode() if text is not None else _encode(part)
    if calls := message.get("tool_calls"):
        yield _encode(calls)


def shared_blocks(one: bytes, other: bytes, block_bytes: int = _HASH_BYTES) -> int:
    """How many blocks two keys or prompts start with in common."""
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return (size * 8 - difference.bit_length()) // (8 * block_bytes)


def groups(keyed: Iterable[tuple[bytes, Run]], max_rows: int) -> Iterator[PrefixGroup]:
    """Split runs, sorted by key, into the largest groups of one run or at most `max_rows` rows."""
    source = iter(keyed)
    window: list[tuple[bytes, Run]] = []
    links: list[int] = []  # the blocks that each run of the window shares with the one before
    while True:
        for key, run in islice(source, max_rows + 1 - len(window)):
            links.append(shared_blocks(window[-1][0], key) if window else _NOTHING)
            window.append((key, run))
        if not window:
            return
        if len(links) == len(window) <= max_rows:
            links.append(_NOTHING)
        size = _group_size(links, (run.rows for _, run in window), max_rows)
        outer_prefix = window[0][0][: max(links[0], links[size], 0) * _HASH_BYTES]
        yield PrefixGroup(outer_prefix, [run for _, run in window[:size]])
        del window[:size], links[:size]


def _group_size(links: Sequence[int], rows: Iterator[int], max_rows: int) -> int:
    """The most runs from the front that are linked more weakly at both ends than within."""
    size, weakest, outside = 1, links[1], max(links[0], 0)
    total = next(rows)
    for end in range(2, len(links)):
        if weakest <= outside or (total := total + next(rows)) > max_rows:
            break
        if links[end] < weakest:
            size, weakest = end, links[end]
    return size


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


def group_rank(group: PrefixGroup) -> bytes:
    tokens = max(run.tokens for run in group.runs)
    return _RANK.pack(NO_LIMIT - tokens, False, min(run.first for run in group.runs))
