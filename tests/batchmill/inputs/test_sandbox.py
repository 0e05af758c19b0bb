"""A cell reaches a prompt as itself, or the row is refused in words that its caller can use."""

import base64
import json

import numpy
import pandas
import pyarrow
import pytest

from batchmill import InvalidInput
from batchmill.inputs import Interface
from tests.support.files import parquet, reader, save
from tests.support.models import RED, encoded

PNG = encoded(RED)


def printed(source, template="{{ x }}"):
    rows = reader(template).items(source)
    return [str(r.refusal or json.loads(r.value)["messages"][-1]["content"]) for r in rows]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (numpy.float32(0.1), "0.1"),
        (numpy.array([0.1, 0.7], "float16"), "[0.1, 0.7]"),
        (numpy.array(["2024-03-14T09:30"], "M8[ns]"), '["2024-03-14T09:30:00"]'),
        (numpy.datetime64("2024-03-14T09:30:00.000000001"), "2024-03-14T09:30:00.000000001"),
        (numpy.timedelta64(90 * 10**9, "ns"), "0:01:30"),
        ({"a": pandas.NA, "b": pandas.Period("2024Q1")}, '{"a": null, "b": "2024Q1"}'),
        ({"b": None, "a": 2**70}, f'{{"b": null, "a": {2**70}}}'),
    ],
)
def test_an_object_prints_alike_alone_and_beside_others(cell, text):
    frame = pandas.DataFrame({"x": pandas.Series([cell, {"c": 0.5}], dtype=object)})
    assert [printed(each)[0] for each in ([{"x": cell}], frame, frame[:1])] == [text] * 3


def test_a_time_that_python_cannot_hold_changes_no_other():
    times = pyarrow.array([0, 1, -1], pyarrow.timestamp("ns", "UTC"))
    far = pyarrow.array([0, 10**12], pyarrow.timestamp("s"))
    assert printed(pyarrow.table({"x": times})) == [
        "1970-01-01T00:00:00+00:00",
        "1970-01-01T00:00:00.000000001+00:00",
        "1969-12-31T23:59:59.999999999+00:00",
    ]
    assert printed(pyarrow.table({"x": far}))[0] == "1970-01-01T00:00:00"


@pytest.mark.parametrize(
    "cell",
    [
        PNG,
        encoded(RED, "JPEG"),
        [encoded(RED, "WEBP")],
        {"bytes": PNG, "path": "a.png"},
        {"bytes": None, "path": "a.png"},
        f"data:image/png;base64,{base64.b64encode(PNG).decode()}",
    ],
    ids=range(6),
)
@pytest.mark.parametrize("template", ["See {{ x }}", "{{ x | tojson }} {{ x }}"])
def test_an_image_is_refused_and_only_where_it_is_printed(cell, template):
    file = save("in.parquet", parquet(pyarrow.table({"x": [cell], "y": ["a"]})))
    assert "an image or another file" in printed(file, template)[0]
    assert printed(file, "{{ y }}{% if x %}!{% endif %}") == ["a!"]


def test_an_images_path_can_be_printed_and_the_whole_row_cannot():
    table = pyarrow.table({"x": [{"bytes": PNG, "path": "a.png"}]})
    assert printed(table, "{{ x.path }}") == ["a.png"]
    assert printed([{"x": {"path": "a.py", "bytes": None}}]) == ['{"path": "a.py", "bytes": null}']
    assert "`x` holds an image" in printed(table, "{{ row }}")[0]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ x.twon }}", "there is no field `twon`; the fields are 'town'"),
        ("{{ x.town.name }}", 'there is no `name` in "Leeds"'),
        ("{{ x.items }}", "there is no field `items`"),
        ("{{ x + 1 }}", "'dict' and 'int'"),
    ],
)
def test_a_mistake_in_a_template_names_no_class_of_ours(template, cause):
    assert printed(pyarrow.table({"x": [{"town": "Leeds"}]}), template)[0].endswith(cause)


@pytest.mark.parametrize(
    ("interface", "advice"),
    [
        (Interface.COMMAND, "--encoding cp1252"),
        (Interface.PYTHON, "encoding='cp1252'"),
        (Interface.HTTP, '"encoding": "cp1252"'),
    ],
)
def test_advice_is_in_the_callers_words(interface, advice):
    with pytest.raises(InvalidInput, match=advice):
        list(reader("{{ x }}", interface=interface).items(save("in.csv", b"x\ncaf\xe9\n")))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.md", "# Title\n\nSome words.\n", "it is a document"),
        ("a.html.gz", "<p>row</p>\n", "it is a document"),
        ("a.txt", "Thanks, Ann.\nSoon, then.\n", "does not look like a table"),
        ("notes", "one\ntwo\n", "does not look like a table"),
        ("a.txt", "Fine flour.\t1\nDamp oats.\t0\n", "does not look like a table"),
    ],
)
def test_a_document_is_not_read_as_rows(name, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        printed(save(name, text), "{{ row }}")


def test_a_table_under_another_name_is_still_one():
    assert printed(save("a.txt", "x,y\n1,2\n"), "{{ row }}") == ['{"x": "1", "y": "2"}']
    assert printed(save("a.txt", "x\none\n")) == ["one"]
