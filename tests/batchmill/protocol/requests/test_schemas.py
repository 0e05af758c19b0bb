import pytest

from batchmill.inputs import columns_in, labels_for, with_schema
from batchmill.protocol import SchemaWalk


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ({"enum": ["a", 1]}, ["a", 1]),
        ({"type": ["boolean", "null"]}, [True, False, None]),
        ({"anyOf": [{"$ref": "#/$defs/B"}, {"const": "x"}]}, [True, False, "x"]),
        ({"type": "integer", "exclusiveMinimum": 0, "maximum": 3.0}, [1, 2, 3]),
        ({"type": "integer", "minimum": 0, "maximum": 256}, None),
        ({"anyOf": [{"const": "x"}, {"type": "string"}]}, None),
        ({"const": "x"}, None),
        ({"enum": [[1], [2]]}, None),
        ({"$ref": "#/properties/f"}, None),
        ({"type": [{}], "enum": 3, "minimum": "x"}, None),
    ],
)
def test_which_fields_have_a_closed_set(field, values):
    schema = {"properties": {"f": field}, "$defs": {"B": {"type": "boolean"}}}
    assert SchemaWalk(schema).closed_sets().get("f") == values


def test_a_schema_that_stands_for_a_huge_one_is_read_only_so_far():
    again = {"$ref": "#/$defs/N"}
    node = {"anyOf": [again] * 500, "properties": dict.fromkeys("abc", again)}
    overrides = with_schema({"return_confidence": True}, again | {"$defs": {"N": node}})
    assert list(columns_in(labels_for(overrides)).kinds) == list("abc")


@pytest.mark.parametrize(
    "leaf",
    [
        {"type": ["integer"] * 8, "minimum": 0, "maximum": 255},
        {"enum": ["a" * 1_000_000, "b"]},
        {"properties": dict.fromkeys(map(str, range(20_000)), True)},
        {"anyOf": [True] * 100_000},
    ],
)
def test_a_large_part_counts_each_time_that_it_is_referred_to(leaf):
    parts = {"Leaf": leaf, "Many": {"anyOf": [{"$ref": "#/$defs/Leaf"}] * 200}}
    schema = {"anyOf": [{"$ref": "#/$defs/Many"}] * 200, "$defs": parts}
    assert SchemaWalk(schema).closed_sets() == {}
    assert labels_for(with_schema({"return_confidence": True}, schema))
