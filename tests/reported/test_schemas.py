"""Schemas of the kinds that other projects' bug reports show. The inputs are our own."""

import datetime as dt
import decimal

import pydantic
import pytest

from tests.support.grammars import can_write, flags_of, one_field, request_for

pytestmark = pytest.mark.slow

# The grammar allows the right answer.


def test_unanchored_pattern_allows_text_after_the_prefix():
    request = one_field("link", {"type": "string", "pattern": "^https?://"})
    assert can_write(request, {"link": "https://example.com/menu"})


def test_length_bounded_string_can_hold_a_quote():
    class Note(pydantic.BaseModel):
        summary: str = pydantic.Field(max_length=200)

    assert can_write(request_for(Note), {"summary": 'The miller said "no".'})


def test_float_enum_can_be_written_as_it_is_spelled():
    request = one_field("score", {"enum": [0.1, 0.3, 0.7]})
    assert can_write(request, '{"score": 0.7}')


def test_open_container_is_not_forced_empty_array_with_max_items():
    request = one_field("tags", {"type": "array", "maxItems": 3})
    assert can_write(request, {"tags": ["flour", "rye"]})


def test_open_container_is_not_refused_array_with_min_items():
    request = one_field("tags", {"type": "array", "minItems": 1})
    assert can_write(request, {"tags": ["flour"]})


def test_local_time_needs_no_invented_offset():
    class Shop(pydantic.BaseModel):
        opens: dt.time

    assert can_write(request_for(Shop), {"opens": "09:30:00"})


def test_endless_whitespace_is_not_allowed_under_a_schema():
    request = one_field("town", {"type": "string"})
    assert can_write(request, {"town": "Leeds"})
    assert not can_write(request, '{"town":' + "\n  " * 200 + '"Leeds"}')


# The verdict on an answer is right.


def test_multiple_of_a_decimal_step_is_not_a_mismatch():
    request = one_field("price", {"type": "number", "multipleOf": 0.01})
    assert flags_of(request, {"price": 19.99}) == []


def test_answer_that_its_class_rejects_is_barred_or_flagged_impossible_date():
    class Booking(pydantic.BaseModel):
        day: dt.date

    request, answer = request_for(Booking), {"day": "2023-02-30"}
    assert not can_write(request, answer) or flags_of(request, answer) == ["schema_mismatch"]


def test_answer_that_its_class_rejects_is_barred_or_flagged_decimal_as_prose():
    class Invoice(pydantic.BaseModel):
        total: decimal.Decimal

    request, answer = request_for(Invoice), {"total": "$1,200"}
    assert not can_write(request, answer) or flags_of(request, answer) == ["schema_mismatch"]


# Valid schemas are taken.


def test_valid_schema_is_not_refused_integer_bound_beyond_64_bits():
    request = one_field("count", {"type": "integer", "minimum": 0, "maximum": 2**64 - 1})
    assert can_write(request, {"count": 12})


def test_valid_schema_is_not_refused_pattern_with_unicode_class():
    request = one_field("name", {"type": "string", "pattern": r"^\p{L}+$"})
    assert can_write(request, {"name": "Zoë"})


def test_pydantic_type_that_is_no_base_model_is_a_schema_dataclass():
    @pydantic.dataclasses.dataclass
    class Rating:
        stars: int = pydantic.Field(ge=1, le=5)

    request = request_for(Rating)
    assert can_write(request, {"stars": 4})
    assert not can_write(request, {"stars": 9})
