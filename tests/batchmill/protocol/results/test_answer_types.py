"""Any type is a schema, and the judge of its answers. The simulated model repeats its prompt."""

import dataclasses
import enum
import json
from datetime import datetime
from ipaddress import IPv4Address
from typing import Annotated, Literal, NamedTuple, TypedDict

import msgspec
import pyarrow
import pydantic
import pytest

from batchmill.inputs import with_schema
from tests.support.queue import row

SAY = {"prompt": "{{ text }}"}


class Rating(pydantic.BaseModel):
    stars: int = pydantic.Field(le=5)
    town: str

    @pydantic.field_validator("town")
    @classmethod
    def known(cls, town):
        if town == "Atlantis":
            raise ValueError("there is no such town")
        return {"leeds": "Leeds"}[town.lower()]


@dataclasses.dataclass
class Bounded:
    stars: Annotated[int, pydantic.Field(le=5)]


@dataclasses.dataclass
class MetaBounded:
    stars: Annotated[int, msgspec.Meta(le=5)]


@dataclasses.dataclass
class Checked:
    stars: int

    def __post_init__(self):
        assert self.stars <= 5


class Stars(TypedDict):
    stars: int


class Pair(NamedTuple):
    left: int
    right: str


class Mood(enum.Enum):
    GLAD = "glad"
    SAD = "sad"


Level = enum.IntEnum("Level", ["LOW", "HIGH"])


def odd(answer):
    assert answer.stars % 2
    return answer


def rated(stars, town):
    return json.dumps({"stars": stars, "town": town})


ANSWERS = [rated(4, "LEEDS"), rated(9, "Leeds"), rated(4, "Atlantis"), rated(4, "York")]
REASONS = [None, "9 is greater than the maximum of 5", "there is no such town", "KeyError: 'york'"]


def test_an_answer_that_the_class_rejects_has_null_cells_a_flag_and_the_reason(served):
    table = served.map(pyarrow.table({"text": ANSWERS}), schema=Rating, **SAY).to_pydict()
    assert (table["stars"], table["town"]) == ([4, None, None, None], ["Leeds", None, None, None])
    assert (table["flags"], table["content"]) == (["", *["schema_mismatch"] * 3], ANSWERS)
    assert table["error"][0] is None
    assert all(map(str.endswith, table["error"][1:], REASONS[1:]))


def test_results_have_the_same_verdicts_for_each_choice(served):
    good, *bad = served.submit(map(row, ANSWERS), schema=Rating, overrides={"n": 2}).results()
    assert [choice.parsed for choice in good.choices] == [Rating(stars=4, town="Leeds")] * 2
    assert (good.flags, good.mismatch, good.schema) == ((), None, Rating)
    for result, reason in zip(bad, REASONS[1:], strict=True):
        assert (result.parsed, result.flags) == (None, ("schema_mismatch",))
        assert all(c.parsed is None and c.mismatch.endswith(reason) for c in result.choices)


@pytest.mark.parametrize(
    ("kind", "good", "parsed", "bad"),
    [
        (list[Bounded], '[{"stars": 4}]', [Bounded(4)], '[{"stars": 9}]'),
        (MetaBounded, '{"stars": 4}', MetaBounded(4), '{"stars": 9}'),
        (Checked, '{"stars": 4}', Checked(4), '{"stars": 9}'),
        (Stars, '{"stars": 4}', {"stars": 4}, "{}"),
        (Pair, '[1, "a"]', Pair(1, "a"), "[1]"),
        (Mood, '"sad"', Mood.SAD, '"mad"'),
        (Literal["a", "b"] | None, '"a"', "a", '"c"'),
        (Annotated[int, pydantic.Field(gt=0)], "3", 3, "0"),
        (pydantic.TypeAdapter(dict[str, bool]), '{"a": true}', {"a": True}, '{"a": 1}'),
        (
            Annotated[Bounded, pydantic.AfterValidator(odd)],
            '{"stars": 1}',
            Bounded(1),
            '{"stars": 2}',
        ),
        (
            Annotated[Rating, pydantic.AfterValidator(odd)],
            rated(1, "Leeds"),
            Rating(stars=1, town="Leeds"),
            rated(2, "Leeds"),
        ),
        (dict[Level, int], '{"1": 5}', {Level.LOW: 5}, '{"3": 5}'),
        (set[int], "[1, 2]", {1, 2}, "[1, 1]"),
        (IPv4Address, '"127.0.0.1"', IPv4Address("127.0.0.1"), '"127.0.0.256"'),
        (datetime, '"2024-02-29T09:30:00"', datetime(2024, 2, 29, 9, 30), '"2023-02-29T09:30:00"'),
    ],
)
def test_any_type_is_a_schema(served, kind, good, parsed, bad):
    fits, fails = served.submit([row(good), row(bad)], schema=kind).results()
    assert (fits.parsed, fails.parsed, fails.flags) == (parsed, None, ("schema_mismatch",))
    table = served.map(pyarrow.table({"text": [good, bad]}), schema=kind, **SAY)
    assert [cell is None for cell in table["error"].to_pylist()] == [True, False]


@pytest.mark.parametrize("kind", [Bounded, MetaBounded])
def test_a_bound_reaches_the_schema_whichever_library_it_is_of(kind):
    assert '"maximum": 5' in json.dumps(with_schema({}, kind))


def test_a_number_that_was_cut_short_is_no_answer(served):
    (result,) = served.submit([row("123456", max_tokens=2)], schema=int).results()
    assert (result.content, result.parsed) == ("12", None)


def test_a_cell_is_what_validators_gave_and_not_what_serializers_would(served):
    class Odd(pydantic.BaseModel):
        word: pydantic.SecretStr
        share: Annotated[float, pydantic.PlainSerializer(round)]
        n: Annotated[int, pydantic.AfterValidator(lambda n: 2 * n)] = pydantic.Field(
            validation_alias="N"
        )

    table = pyarrow.table({"text": ['{"word": "a", "share": 1.6, "N": 1}']})
    found = served.map(table, schema=Odd, **SAY).select(["word", "share", "N"])
    assert found.to_pylist() == [{"word": "a", "share": 1.6, "N": 2}]
