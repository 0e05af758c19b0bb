"""An input's columns come back with their own types and values."""

import io
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.files import SCHEMA, save
from tests.support.properties import seeded
from tests.support.queue import row

DAY = 86_400
UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
LONG = st.integers(-(2**50), 2**50)
TEXT = st.text(max_size=4) | st.sampled_from(["nan", "test", "=1", "null"])
BYTES = st.binary(max_size=4) | TEXT.map(str.encode)
LEAVES = {
    pa.null(): st.none(),
    pa.bool_(): st.booleans(),
    **{
        pa.type_for_alias(f"int{n}"): st.integers(-(2 ** (n - 1)), 2 ** (n - 1) - 1)
        for n in (8, 32, 64)
    },
    **{pa.type_for_alias(f"uint{n}"): st.integers(0, 2**n - 1) for n in (16, 64)},
    **{pa.type_for_alias(f"float{n}"): st.floats(width=n) for n in (16, 32, 64)},
    **dict.fromkeys([pa.string(), pa.large_string()], TEXT),
    **dict.fromkeys([pa.binary(), pa.large_binary()], BYTES),
    pa.binary(3): st.binary(min_size=3, max_size=3),
    pa.decimal128(9, 2): st.decimals("-9999999.99", "9999999.99", places=2),
    pa.decimal256(50, 40): st.decimals(-1, 1, places=20),
    pa.date32(): st.integers(-(10**6), 4 * 10**6),
    pa.date64(): st.integers(-(10**5), 10**5).map(lambda days: days * DAY * 1000),
    **{pa.timestamp(unit, zone): LONG for unit in UNITS for zone in (None, "Asia/Kolkata")},
    **{pa.duration(unit): LONG for unit in UNITS},
    pa.time32("ms"): st.integers(0, DAY * 1000 - 1),
    pa.time64("ns"): st.integers(0, DAY * 10**9 - 1),
    pa.dictionary(pa.int8(), pa.string()): TEXT,
}
UNNESTED = {
    pa.string_view(): TEXT,
    pa.uuid(): st.binary(min_size=16, max_size=16),
    pa.json_(): st.sampled_from(['{"a": 1.10}', "null", '"x"']),
}
TYPES = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: st.one_of(
        inner.map(pa.list_),
        inner.map(pa.large_list),
        inner.map(lambda kind: pa.list_(kind, 2)),
        st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(pa.struct),
        st.builds(pa.map_, st.sampled_from([pa.string(), pa.int8(), pa.binary()]), inner),
    ),
    max_leaves=3,
)


def cells(kind):
    if pa.types.is_struct(kind):
        filled = st.fixed_dictionaries({field.name: cells(field.type) for field in kind})
    elif pa.types.is_map(kind):
        filled = st.lists(st.tuples(LEAVES[kind.key_type], cells(kind.item_type)), max_size=2)
    elif pa.types.is_nested(kind):
        size = getattr(kind, "list_size", None)
        filled = st.lists(cells(kind.value_type), min_size=size or 0, max_size=size or 2)
    else:
        filled = (LEAVES | UNNESTED)[kind]
    return st.none() | filled


@st.composite
def tables(draw):
    size, columns = draw(st.integers(1, 4)), {}
    for number, kind in enumerate(
        draw(st.lists(TYPES | st.sampled_from(list(UNNESTED)), min_size=1, max_size=5))
    ):
        values = draw(st.lists(cells(kind), min_size=size, max_size=size))
        columns[f"c{number}"] = pa.array(values, kind)
    return pa.table({"text": ["a"] * size} | columns)


def through_parquet(table):
    pq.write_table(table, file := io.BytesIO())
    return pq.read_table(file)


def bits(array):
    """Its values in a form in which NaN equals itself, and no time is too far off."""
    if isinstance(array, pa.ChunkedArray):
        return [cell for chunk in array.chunks for cell in bits(chunk)]
    kind, valid = array.type, array.is_valid().to_pylist()
    if pa.types.is_map(kind):
        return bits(array.cast(pa.list_(kind.field(0))))
    if pa.types.is_struct(kind):
        return list(zip(valid, *map(bits, array.flatten()), strict=True))
    if pa.types.is_nested(kind):
        return [cell.is_valid and bits(cell.values) for cell in array]
    if pa.types.is_temporal(kind):
        array = array.view(f"int{kind.bit_width}")
    return list(map(repr, array.to_pylist()))


def assert_same(found, expected):
    for name in expected.column_names:
        assert (found[name].type, bits(found[name])) == (expected[name].type, bits(expected[name]))


@seeded(60)
@given(table=tables(), is_file=st.booleans())
def test_a_table_of_any_types_comes_back_equal(written, served, table, is_file):
    pq.write_table(table, "in.parquet")
    stored = pq.read_table("in.parquet")
    assert_same(
        written("out.parquet", "in.parquet" if is_file else table, prompt="{{ text }}"), stored
    )
    mapped = served.map(table, prompt="{{ text }} {{ row | length }}")
    assert mapped["error"].null_count == len(table)
    assert_same(mapped, table)
    assert_same(through_parquet(mapped), stored)


def test_pandas_reads_its_own_types_back(written):
    frame = pandas.DataFrame(
        {
            "text": ["a", "b"],
            "count": pandas.array([2**60 + 1, None], "Int64"),
            "size": pandas.Categorical(
                ["large", "small"], ["small", "medium", "large"], ordered=True
            ),
            "month": pandas.period_range("2024-01", periods=2, freq="M"),
            "at": pandas.to_datetime(["2024-01-01 00:00:00.000000001", None]).tz_localize(
                "Europe/Oslo"
            ),
        }
    )
    frame.to_parquet("in.parquet")
    written("out.parquet", "in.parquet", prompt="{{ text }}")
    pandas.testing.assert_frame_equal(pandas.read_parquet("out.parquet")[list(frame)], frame)


@pytest.mark.parametrize("kind", [pandas.DataFrame, polars.DataFrame])
def test_a_frames_own_objects_keep_their_types(written, kind):
    columns = {
        "text": ["a", "b"],
        "day": [date(2024, 1, 1), None],
        "price": [Decimal("1.10"), Decimal("20.00")],
        "blob": [b"test", b"\xb5\xeb-"],  # which is "test" in base64
        "seen": [[datetime(2024, 1, 1, tzinfo=UTC)], []],
    }
    table = written("out.parquet", kind(columns), prompt="{{ text }}")
    assert table.select(list(columns)).to_pydict() == columns


def test_objects_of_several_types_are_not_made_into_one(written):
    mixed = pandas.Series([True] * 256 + [2.5], dtype=object)
    table = written("out.parquet", pandas.DataFrame({"text": "a", "x": mixed}), prompt="{{ text }}")
    assert table["x"].to_pylist()[-2:] == ["true", "2.5"]


def test_shards_get_types_that_hold_them_all(written):
    noon = datetime(2024, 1, 1, 12)
    first = {
        "n": pa.array([1], "int8"),
        "at": pa.array([noon], "timestamp[ms]"),
        "big": [2**60 + 1],
        "late": [None],
    }
    second = {"N": [2**40], "at": pa.array([1], "timestamp[ns]"), "big": [0.5], "late": [b"x"]}
    for number, columns in enumerate((first, second)):
        pq.write_table(pa.table({"text": ["a"]} | columns), f"part-{number}.parquet")
    table = written("out.parquet", "part-*.parquet", prompt="{{ text }}")
    assert table["at"].cast("int64").to_pylist() == [1_704_110_400 * 10**9, 1]
    assert table.select(["n", "big", "late"]).to_pydict() == {
        "n": [1, 2**40],
        "big": [str(2**60 + 1), "0.5"],
        "late": [None, b"x"],
    }


def test_a_row_that_never_ran_keeps_its_values(client, cli, url):
    table = pa.table(
        {
            "text": ["a", " "],
            "x": [float("nan"), None],
            "id": pa.array([UUID(int=1).bytes] * 2, pa.uuid()),
        }
    )
    batch = client.submit(table, model="m", prompt="{{ text }}")
    batch.cancel()
    cli("results", batch.id, "-o", "out.parquet", "--redis", url)
    assert_same(found := pq.read_table("out.parquet"), table)
    assert found["error_code"].to_pylist() == ["batch_cancelled", "invalid_request"]


def test_the_further_columns_of_a_table_of_chats_are_its_own(written):
    own = {"source": ["web"], "prompt": ["a"], "score": pa.array([1], "int8"), "user": [b"\xff"]}
    chats = {
        "messages": [row("a b c")["messages"]],
        "max_tokens": [2],
        "metadata": [{"on": date(2024, 1, 1)}],
    }
    pq.write_table(pa.table(chats | own), "in.parquet")
    table = written("out.parquet", "in.parquet")
    assert_same(table, pa.table(own | {"on": [date(2024, 1, 1)]}))
    assert (table["flags"][0].as_py(), table["completion_tokens"][0].as_py()) == ("truncated", 2)


@pytest.mark.parametrize("name", ["temprature", "Max Tokens", "max_new_tokens"])
def test_a_column_that_is_nearly_a_request_field_is_refused(written, name):
    table = written("out.parquet", pa.table({"messages": [row("a")["messages"]], name: [1]}))
    assert name in table["error"][0].as_py()


def test_an_outputs_schema_is_the_same_whatever_the_rows_and_answers_are(written):
    open_parts = {
        "any": {},
        "counts": {"type": "object", "additionalProperties": {"type": "integer"}},
    }
    times = {"n": {"type": "integer"}, "at": {"type": "string", "format": "date-time"}}
    schema = SCHEMA | {"properties": SCHEMA["properties"] | open_parts | times}
    nights = [
        ['{"any": 1, "counts": {"a": 1}, "n": 1, "at": "2024-01-01T00:00:00Z", "content": [1]}']
        * 2,
        [
            '{"any": "x", "counts": {}, "n": 99999999999999999999, "at": "2024-01-01T00:00:00"}',
            '{"n": "x"}',
        ],
        [" "],
    ]
    found = [
        written(
            "out.parquet",
            pa.table({"text": texts, "x": pa.nulls(len(texts), "double")}),
            "--raw",
            prompt="{{ text }}",
            schema=schema,
            overrides={"temperature": 0},
        )
        for texts in nights
    ]
    assert found[0].schema == found[1].schema == found[2].schema
    assert (found[0]["shared_answer"][1].as_py(), found[1]["counts"][0].as_py()) == (True, "{}")
    assert found[1]["n"].to_pylist() == [None, None]
    too_large, mismatch = found[1]["error"].to_pylist()
    assert "cannot hold 99999999999999999999" in too_large
    assert mismatch == "`n`: 'x' is not of type 'integer'"


def test_a_table_of_embeddings_has_their_columns_though_every_row_failed(written):
    table = written("out.parquet", save("in.csv", "text,n\n,1\n"), embed="{{ text }}")
    assert "embedding" in table.column_names
    assert "content" not in table.column_names


NOON, CHAT = datetime(2024, 1, 1, 12), row("a")["messages"]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pandas.cut([1, 9], [0.5, 2.5]), ["(0.5, 2.5]", None]),
        (pandas.Categorical(pandas.period_range("2024-01", periods=1, freq="M")), ["2024-01"]),
        (pandas.Categorical([None, None]), [None, None]),
        (pandas.Categorical([3, 1]), [3, 1]),
        (pandas.Series([pandas.Timestamp(1)], dtype=object), ["1970-01-01T00:00:00.000000001"]),
    ],
)
def test_pandas_odd_columns_keep_their_values(written, column, expected):
    frame = pandas.DataFrame({"x": column}).assign(text="a")
    assert written("out.parquet", frame, prompt="{{ text }}")["x"].to_pylist() == expected


def test_a_frames_own_types_are_restored_even_under_another_name(written):
    counts = pandas.array([2**60 + 1, None], "Int64")
    frame = pandas.DataFrame({"text": "a", "n": counts, "content": counts})
    written("out.parquet", frame, prompt="{{ text }}")
    found = pandas.read_parquet("out.parquet")
    assert found["n"].array.equals(counts)
    assert found["input_content"].array.equals(counts)
    sizes = polars.Series(["large"], dtype=polars.Enum(["small", "large"]))
    written("out.parquet", polars.DataFrame({"text": ["a"], "size": sizes}), prompt="{{ text }}")
    assert polars.read_parquet("out.parquet")["size"].dtype == sizes.dtype


def test_an_order_that_is_too_long_to_keep_is_not_claimed(written):
    levels = ["z", "a", *(f"level {n:>9}" for n in range(1500))]
    frame = pandas.DataFrame({"text": pandas.Categorical(["a", "z"], levels, ordered=True)})
    column = written("out.parquet", frame, prompt="{{ text }}")["text"]
    assert (column.to_pylist(), column.type.ordered) == (["a", "z"], False)


def strict(name):
    return pa.array([{name: 1}], pa.struct([pa.field(name, pa.int8(), nullable=False)]))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (
            pa.array([datetime(9999, 12, 31)]),
            pa.array([NOON], "timestamp[ns]"),
            ["9999-12-31T00:00:00", "2024-01-01T12:00:00"],
        ),
        (strict("a"), strict("b"), [{"a": 1, "b": None}, {"a": None, "b": 1}]),
        (*[pa.array([1], pa.bool8())] * 2, [True, True]),
    ],
)
def test_a_column_is_written_whatever_its_shards_types(written, first, second, expected):
    for number, column in enumerate((first, second)):
        pq.write_table(pa.table({"text": ["a"], "x": column}), f"part-{number}.parquet")
    assert (
        written("out.parquet", "part-*.parquet", prompt="{{ text }}")["x"].to_pylist() == expected
    )


def test_pandas_reads_shards_whose_types_were_widened(written):
    for number, (value, kind) in enumerate([(1, "Int32"), (2**40, "Int64")]):
        frame = pandas.DataFrame({"text": "a", "n": pandas.array([value], kind)})
        frame.to_parquet(f"part-{number}.parquet")
    written("out.parquet", "part-*.parquet", prompt="{{ text }}")
    assert pandas.read_parquet("out.parquet")["n"].tolist() == [1, 2**40]


def test_the_keys_of_metadata_take_no_type_from_some_rows_alone(written):
    notes = [{"a": 1}] * 256 + [{"a": 2.5}, {"b": 1}]
    frame = pandas.DataFrame({"messages": [CHAT] * 258, "metadata": notes})
    assert written("out.parquet", frame)["a"].to_pylist()[-3:] == [1, 2.5, None]


def test_a_column_beside_metadata_that_has_its_name_is_not_overwritten(written):
    own = pa.table({"source": ["outer"], "metadata": [{"source": "inner", "on": NOON}]})
    assert_same(written("out.parquet", own.append_column("messages", [[CHAT]])), own)
