from batchmill.outputs import arrow
from tests.support.queue import row


def test_a_parquet_column_has_the_narrowest_type_that_loses_nothing(written, monkeypatch):
    monkeypatch.setattr(arrow, "GROUP_BYTES", 1)
    given = [
        {"n": 1, "x": 1, "mixed": 1, "long": 2**60 + 1, "on": True},
        {"n": None, "x": 0.5, "mixed": "007", "long": 0.5, "late": {"a": 1}},
        "a note",
    ]
    table = written("out.parquet", [row("a", metadata=metadata) for metadata in given])
    assert {name: table[name].to_pylist() for name in table.column_names[2:9]} == {
        "n": [1, None, None],
        "x": [1.0, 0.5, None],
        "mixed": ["1", "007", None],
        "long": [str(2**60 + 1), "0.5", None],
        "on": [True, None, None],
        "late": [None, {"a": 1}, None],
        "metadata": [None, None, "a note"],
    }


def test_lists_and_objects_are_nested_as_far_as_their_cells_agree(written):
    given = [
        {"tags": [], "odd": [1], "deep": {"a": [{"b": 1}]}, "bare": {}, "keyed": {"0": 1}},
        {"tags": ["a", 1], "odd": {"a": 1}, "deep": {"a": [{"b": 0.5}, None], "c": True}},
        {"keyed": dict.fromkeys(map(str, range(1, 257)), 1)},
    ]
    first, second, _ = written("out.parquet", [row("a", metadata=m) for m in given]).to_pylist()
    assert {name: first[name] for name in given[0]} == {
        "tags": [],
        "odd": "[1]",
        "deep": {"a": [{"b": 1.0}], "c": None},
        "bare": "{}",
        "keyed": '{"0": 1}',
    }
    assert (second["tags"], second["deep"]) == (["a", "1"], given[1]["deep"])
