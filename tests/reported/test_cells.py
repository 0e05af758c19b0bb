"""Tables of the kinds that other projects' bug reports show. The inputs are our own."""

import datetime as dt
import enum
import json
from pathlib import Path

import numpy
import pandas
import pyarrow

from batchmill import InvalidInput
from batchmill.submit import RowBuilder
from tests.support.files import reader
from tests.support.grammars import HELLO, request_for

HERE = Path(__file__).parent


def prompts(source, template):
    """The user's message that each record gives, or why its row is refused."""
    return [
        f"refused: {row.refusal}"
        if row.refusal
        else json.loads(row.value)["messages"][-1]["content"]
        for row in reader(template).items(source)
    ]


def requests(source):
    """The id and the body of each row that would be queued. A refused row raises."""
    builder, found = RowBuilder({}), []
    try:
        for row, parsed in map(builder.take, reader().items(source)):
            if parsed.refusal:
                raise parsed.refusal
            found.append((row.custom_id, json.loads(row.body)))
    finally:
        builder.close()
    return found


# The model is shown the cell's own value.


def test_nested_cell_is_not_retyped_by_other_rows_time_of_day():
    cells = [{"due": dt.date(2024, 5, 1)}, {"due": dt.datetime(2024, 5, 2, 15, 30)}]
    assert prompts(pandas.DataFrame({"task": cells}), "{{ task.due }}") == [
        "2024-05-01",
        "2024-05-02T15:30:00",
    ]


def test_nested_cell_is_not_retyped_by_other_rows_boolean_and_integer():
    frame = pandas.DataFrame({"spec": [{"value": 2.5}, {"value": True}, {"value": 3}]})
    assert prompts(frame, "{{ spec.value }}") == ["2.5", "true", "3"]


def test_nested_cell_is_not_reordered_by_other_rows_schema_fields():
    def row(*names):
        schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
        return request_for(schema)

    frame = pandas.DataFrame([row("verdict"), row("reasons", "verdict")])
    schema = requests(frame)[1][1]["response_format"]["json_schema"]["schema"]
    assert list(schema["properties"]) == ["reasons", "verdict"]  # the model writes in this order


def test_json_typed_column_is_decoded_for_a_template():
    import datasets

    features = datasets.Features({"info": datasets.Json()})
    table = datasets.Dataset.from_dict({"info": [{"town": "Malmö"}]}, features=features)
    assert table[0]["info"] == {"town": "Malmö"}
    assert prompts(table, "{{ info.town | default('unknown') }}") == ["Malmö"]


def test_json_typed_column_is_decoded_for_messages(tmp_path):
    import datasets

    path = HERE / "uneven_chats.jsonl"  # `datasets` gives such messages its Json type by itself
    table = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path))
    assert [body for _, body in requests(table)] == [body for _, body in requests(path)]


def test_parquet_period_is_its_text_not_its_ordinal(tmp_path):
    months = pandas.period_range("2024-01", periods=2, freq="M")
    pandas.DataFrame({"month": months}).to_parquet(tmp_path / "sales.parquet")
    assert prompts(tmp_path / "sales.parquet", "{{ month }}") == ["2024-01", "2024-02"]


def test_numpy_time_is_not_a_count_of_nanoseconds():
    rows = [{"sent": numpy.datetime64("2024-03-14T09:30:00", "ns")}]
    assert prompts(rows, "{{ sent }}")[0].startswith("2024-03-14T09:30:00")


def test_enum_cell_is_its_value():
    class Tone(str, enum.Enum):  # noqa: UP042
        FORMAL = "formal"

    assert prompts([{"tone": Tone.FORMAL}], "Be {{ tone }}.") == ["Be formal."]


def test_nested_float32_has_no_invented_digits():
    table = pyarrow.table({"scores": pyarrow.array([[0.1, 0.7]], pyarrow.list_(pyarrow.float32()))})
    assert prompts(table, "{{ scores }}") == ["[0.1, 0.7]"]


def test_image_cell_is_not_sent_as_base64_text():
    import datasets
    from PIL import Image

    table = datasets.Dataset.from_dict({"photo": [Image.new("RGB", (4, 4), "red")]})
    try:
        (content,) = prompts(table, "Describe {{ photo }}")
    except InvalidInput:
        return  # a refusal is right too, as is an image part
    assert not (isinstance(content, str) and "iVBOR" in content)


def test_comment_lines_are_not_silently_a_header_of_one_column():
    notes = []
    try:
        rows = list(reader("{{ row }}", tell=notes.append).items(HERE / "two_comment_lines.csv"))
    except InvalidInput:
        return  # stopping to ask is right too
    assert notes or [json.loads(row.value)["metadata"] for row in rows] == [
        {"id": "1", "street": "Weir Lane", "tree": "alder"},
        {"id": "2", "street": "Mill Road", "tree": "willow"},
    ]


# Ordinary tables are taken.


def test_integer_column_name_can_be_named_in_a_template():
    frame = pandas.DataFrame([["a1", "Fine flour."]])  # as from read_csv(header=None)
    assert prompts(frame, "{{ row[1] }}") == ["Fine flour."]


def test_repeated_name_of_unused_columns_is_no_obstacle():
    left = pandas.DataFrame({"id": [1], "text": ["Fine flour."]})
    frame = pandas.concat([left, pandas.DataFrame({"id": [1], "stars": [5]})], axis=1)
    assert prompts(frame, "{{ text }}") == ["Fine flour."]  # as for the same table in a CSV


def test_whole_number_id_survives_a_gap_in_its_column():
    frame = pandas.DataFrame([{"custom_id": 7, "messages": HELLO}, {"messages": HELLO}])
    assert [custom_id for custom_id, _ in requests(frame)] == ["7", "line-2"]
