import json

import pandas
import pyarrow

from tests.support.files import PORT, columns, parquet, prompts, said, save, taken

ORDERS = [{"order": {"tea": 1, "to": [{"a": 1}]}}, {"order": {"jam": 2, "to": [{"b": 2}, None]}}]


def saved(rows):
    return save("in.parquet", parquet(pyarrow.Table.from_pylist(rows)))


def bodies(rows):
    return [json.loads(row.body) for row, _ in taken(saved(rows), None)]


def test_padding_reaches_no_schema_and_no_template_argument():
    def request(schema, **more):
        form = {"type": "json_schema", "json_schema": {"schema": schema}}
        return {"messages": [said("user", "Hi")], "response_format": form, **more}

    rows = [
        request(PORT, chat_template_kwargs={"enable_thinking": False}, logit_bias={"1": 1}),
        request({"enum": ["a", None]}, chat_template_kwargs={"a": 1}, logit_bias={"2": 1}),
    ]
    assert bodies(rows) == rows
    assert bodies([{"body": row} for row in rows]) == rows


def test_padding_reaches_no_prompt_but_its_fields_can_be_named():
    assert prompts(saved(ORDERS), "{{ order }} [{{ order.tea }}]") == [
        '{"tea": 1, "to": [{"a": 1}]} [1]',
        '{"to": [{"b": 2}, null], "jam": 2} []',
    ]
    assert "null" not in prompts("in.parquet", "{{ row | tojson }}")[0]


def test_harmless_nulls_stay_so_that_a_run_resumes():
    assert columns(saved(ORDERS), "{{ order }}")[0]["order"]["jam"] is None
    messages = [said("user", "Hi", name=None), said("user", "Hi", name="Ann")]
    rows = [{"messages": messages, "metadata": {"schema": {"a": None, "b": 1}}}]
    ((row, _),) = taken(saved(rows), None)
    assert [{**json.loads(row.body), "metadata": json.loads(row.metadata)}] == rows


def test_a_null_in_a_map_is_no_padding():
    kind = pyarrow.map_("string", pyarrow.struct({"x": "int8", "y": "int8"}))
    table = pyarrow.table({"text": pyarrow.array([[("a", None), ("b", {"x": 1})]], kind)})
    assert prompts(save("in.parquet", parquet(table))) == ['{"a": null, "b": {"x": 1}}']


def test_padding_that_pandas_has_read_reaches_no_schema():
    def request(**fields):
        form = {"type": "json_schema", "json_schema": {"schema": {"properties": fields}}}
        return {"messages": [said("user", "Hi")], "response_format": form}

    rows = [request(a={"type": "string"}), request(b={"type": "string"})]
    own = [request(a={"default": None})]
    for frame, expected in ((pandas.read_parquet(saved(rows)), rows), (pandas.DataFrame(own), own)):
        assert [json.loads(row.body) for row, _ in taken(frame, None)] == expected
