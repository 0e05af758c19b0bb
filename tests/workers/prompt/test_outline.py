import enum
from typing import Literal

import pydantic

from batchmill.inputs import with_schema
from batchmill_workers.prompt.outline import outline_of


class Mood(enum.Enum):
    """How the writer feels."""

    GLAD = "glad"
    SAD = "sad"


class Sack(pydantic.BaseModel):
    grain: Literal["oats", "rye"]
    kilos: int = pydantic.Field(ge=1, description="The weight of one.")


class Order(pydantic.BaseModel):
    """An order to the mill."""

    is_urgent: bool = pydantic.Field(description="True if it is for today.")
    sacks: list[Sack] = pydantic.Field(max_length=3)
    mood: Mood | None = None
    counts: dict[str, float]


class Part(pydantic.BaseModel):
    name: str = pydantic.Field(title="What it is called")
    parts: list["Part"]


def outline(kind):
    return outline_of(with_schema({}, kind)["response_format"]["json_schema"]["schema"])


def test_a_class_is_its_shape_and_then_a_line_on_each_field():
    assert outline(Order) == (
        """{
  "is_urgent": true or false,
  "sacks": [{
    "grain": "oats" or "rye",
    "kilos": integer
  }, ...],
  "mood": "glad" or "sad" or null,
  "counts": {
    <any key>: number
  }
}

An order to the mill.
is_urgent: True if it is for today.
sacks: (maxItems: 3)
sacks[].kilos: The weight of one. (minimum: 1)
mood: How the writer feels."""
    )


def test_a_definition_that_holds_itself_is_named():
    assert outline(Part) == (
        'Part\n\nPart is {\n  "name": string,\n  "parts": [Part, ...]\n}\n\n'
        "Part.name: What it is called."
    )


def test_each_alternative_keeps_its_description_and_no_rule_is_left_out():
    queues = [{"const": "A", "description": "Praise."}, {"const": "B", "description": "Blame."}]
    schema = {"properties": {"queue": {"oneOf": queues}}, "not": {"$ref": "#/$defs/Empty"}}
    assert outline_of(schema | {"$defs": {"Empty": {"maxProperties": 0}}}).split("\n\n") == [
        '{\n  "queue": "A" or "B"\n}',
        "Empty is any",
        '(not: {"$ref": "#/$defs/Empty"})\nqueue: If "A": Praise. If "B": Blame.\n'
        "Empty: (maxProperties: 0)",
    ]


def test_titles_that_say_something_are_kept_and_rival_objects_are_told_apart():
    def form(unit):
        return {"properties": {"n": {"type": "integer", "description": unit}}}

    fields = {
        "q1": {"title": "Country", "oneOf": [{"const": 1, "title": "Peru"}, {"const": 2}]},
        "claim": {"anyOf": [form("Dollars."), form("Days.")]},
    }
    text = outline_of({"properties": fields, "anyOf": [{"required": ["q1"]}]})
    assert text.rpartition("\n\n")[2].splitlines() == [
        '(anyOf: [{"required": ["q1"]}])',
        "q1: Country. If 1: Peru.",
        "claim (form 1).n: Dollars.",
        "claim (form 2).n: Days.",
    ]
