import json

import pytest

from batchmill.protocol.requests.rows import parse_row
from tests.support.files import PORT, PORT_FORMAT, TIDE, called, refused, request_in, said

HELLO = [said("user", "Hi")]


def test_columns_of_json_text_are_read():
    request = {"messages": HELLO, "tools": [TIDE], "response_format": PORT_FORMAT, "stop": ["a"]}
    row = {name: json.dumps(value, indent=1) for name, value in request.items()}
    assert request_in(row | {"tool_choice": "auto"}) == request | {"tool_choice": "auto"}
    assert request_in({"body": json.dumps(request)}) == request
    assert parse_row(row | {"metadata": '{"a": 1}'}, {}).metadata == b'{"a": 1}'


def test_schemas_and_calls_may_be_json_text_of_their_own():
    def request(written):
        return {
            "messages": [said("assistant", None, tool_calls=written([called("c")]))],
            "tools": [{"function": {"name": "f", "parameters": written(PORT)}}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": written(PORT)}},
        }

    assert request_in(request(json.dumps)) == request(lambda value: value)


def test_text_that_only_looks_like_json_stays_text():
    row = {"messages": [said("user", "[1]")], "stop": '["a"]'}
    assert request_in(row) == row
    assert parse_row(row | {"metadata": "{}"}, {}).metadata == b'"{}"'


@pytest.mark.parametrize("text", [str(HELLO), "[{"])
def test_text_that_is_not_json_is_named(text):
    assert refused({"messages": text}) == ("messages", "invalid_request")
