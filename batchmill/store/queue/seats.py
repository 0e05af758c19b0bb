"""How much of a replica a row takes. A seat is room for one sequence."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, compress
from typing import Any

import msgspec
from msgspec import Struct

from batchmill.protocol import Row, count_inputs

MAX_SEATS = 64  # of one row or one parcel; a row's further choices wait for its earlier ones
SEAT_BYTES = 4 << 20  # a larger row takes more seats, so that seats also bound a replica's memory

Request = tuple[bytes, bytes, int]  # a row's body and changes, and the attempts of its last result


class _Fields(Struct):
    n: float | None = None
    temperature: float | None = None
    seed: float | None = None
    beam_width: float | None = None
    return_context_logits: bool | None = None
    return_generation_logits: bool | None = None


_WIDENING = rb"beam_width|return_(?:context|generation)_logits"
_WIDENS = re.compile(rb'"(?:%b)":' % _WIDENING)
_MAY_WIDEN = re.compile(rb'"(?:n|%b)":' % _WIDENING)
_decode = msgspec.json.Decoder(_Fields).decode


def seats_of(row: Row) -> int:
    is_plain = row.kind == "generation" and row.changes == b"{}" and not row.redo
    size = len(row.body) + len(row.metadata)
    if is_plain and size < SEAT_BYTES and not _MAY_WIDEN.search(row.body):
        return 1
    choices = len(row.redo) if row.kind == "generation" else count_inputs(row.body)
    for fields in (row.changes, row.body):
        if fields and not choices and b'"n":' in fields:
            choices = int(_decode(fields).n or 0)
    if _WIDENS.search(row.body) or _WIDENS.search(row.changes):
        choices = max(choices, _width_of(row))
    return min(max(choices, size // SEAT_BYTES + 1), MAX_SEATS)


def _width_of(row: Row) -> int:
    """Logits are read from one sequence for each position."""
    changed, given = _decode(row.changes), _decode(row.body or b"{}")
    for name in ("return_context_logits", "return_generation_logits"):
        if _first(getattr(changed, name), getattr(given, name)):
            return MAX_SEATS
    return int(_first(changed.beam_width, given.beam_width) or 1)


def fixed_request(row: Row, defaults: Mapping[str, Any] = {}) -> Request | None:
    """What rows that can share an answer have in common. None if this row must have its own."""
    if not row.repeated or row.redo:
        return None
    changed, given = _decode(row.changes), _decode(row.body)
    temperature = _first(changed.temperature, given.temperature, defaults.get("temperature"))
    seed = _first(changed.seed, given.seed, defaults.get("seed"))
    beams = _first(changed.beam_width, given.beam_width) or 1
    if temperature == 0 or seed not in (None, -1) or beams > 1 or row.kind != "generation":
        return row.body, row.changes, row.earlier.attempts if row.earlier else 0
    return None


def mean_seats(rows: Sequence[Row]) -> float | None:
    """What a parcel stores of them. None stands for the usual one seat a row."""
    seats = sum(_seats_in_turn(rows))
    return seats / len(rows) if seats != len(rows) else None


def first_seated(rows: dict[int, Row]) -> dict[int, Row]:
    """The rows that one lease runs: all, unless a retry made them wider."""
    taken = accumulate(_seats_in_turn(rows.values()))
    return dict(compress(rows.items(), (int(seats) <= MAX_SEATS for seats in taken)))


def _seats_in_turn(rows: Iterable[Row]) -> Iterator[float]:
    """A row that shares an earlier one's answer takes only memory."""
    seen: set[Request] = set()
    for row in rows:
        request = fixed_request(row)
        yield (len(row.body) + len(row.metadata)) / SEAT_BYTES if request in seen else seats_of(row)
        if request:
            seen.add(request)


def _first(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)
