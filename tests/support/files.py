"""What the tests of inputs and outputs share."""

import csv
import io
import json
from contextlib import closing
from pathlib import Path

import pyarrow
import pyarrow.parquet

from batchmill.inputs.reader import Reader
from batchmill.protocol import ReadOptions
from batchmill.protocol.requests.rows import parse_row
from batchmill.submit.row_builder import RowBuilder


def save(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def reader(prompt=None, **options):
    how = {name: options.pop(name) for name in ("tell", "defer", "interface") if name in options}
    return Reader(ReadOptions(prompt=prompt, **options), **how)


def taken(source, prompt="{{ text }}", **options):
    with closing(RowBuilder({})) as intake:
        return [intake.take(item) for item in reader(prompt, **options).items(source)]


def prompts(source, prompt="{{ text }}", **options):
    """Each row's last message, or else its line and why it was refused."""
    return [
        (row.line, str(entry.refusal))
        if entry.refusal
        else json.loads(row.body)["messages"][-1]["content"]
        for row, entry in taken(source, prompt, **options)
    ]


def columns(source, prompt="{{ text }}", **options):
    return [json.loads(row.metadata) for row, _ in taken(source, prompt, **options)]


def read_csv(name, **options):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **options))


def parquet(table):
    out = io.BytesIO()
    pyarrow.parquet.write_table(table, out)
    return out.getvalue()


SCHEMA = {
    "type": "object",
    "properties": {
        "label": {"type": "string"},
        "score": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "content": {"type": "array"},
    },
}


def request_in(line):
    """The request that a line gives, which must not be refused."""
    parsed = parse_row(line if isinstance(line, str) else json.dumps(line), {})
    assert parsed.refusal is None
    return json.loads(parsed.body)


def refused(line):
    """The field that a line is refused for, and the code."""
    refusal = parse_row(line if isinstance(line, str) else json.dumps(line), {}).refusal
    assert all(step in str(refusal) for step in (refusal.param or "").split("."))
    return refusal.param, refusal.code


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def called(id, name="tide", **arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {
    "type": "function",
    "function": {"name": "tide", "description": "Tides.", "parameters": PORT},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA+/"}}
PORT_FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": PORT}}
