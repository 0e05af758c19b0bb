import json

import pytest

from batchmill.protocol import Refusal, Row, check_fields, parse_row, pooling_request_of
from batchmill.store import fixed_request, seats_of


def parsed(url, overrides=None, **body):
    return parse_row({"url": f"/v1/{url}", "body": body}, overrides or {})


@pytest.mark.parametrize(
    ("given", "inputs"),
    [("a", ["a"]), (["a", "b"], ["a", "b"]), ([1, 2], [[1, 2]]), ([[1], [2]], [[1], [2]])],
)
def test_each_input_takes_a_seat_and_an_answer_can_be_shared(given, inputs):
    body = parsed("embeddings", {"dimensions": 8.0}, model="e", user="u", input=given).body
    row = Row(0, 1, "a", body, changes=b'{"model": "f"}', repeated=True, kind="embedding")
    request = pooling_request_of(row, {"input_type": "query", "dimensions": 4})
    assert (request.input, request.dimensions, request.input_type) == (inputs, 8, "query")
    assert (request.model, seats_of(row), bool(fixed_request(row))) == ("f", len(inputs), True)


@pytest.mark.parametrize(
    ("url", "body", "cause"),
    [
        ("embeddings", {}, "`input` is missing"),
        ("embeddings", {"input": []}, "`input`: expected `array` of length >= 1"),
        ("embeddings", {"input": ["a", ""]}, "`input[1]`"),
        ("embeddings", {"input": ["a"] * 2049}, "<= 2048"),
        ("embeddings", {"input": [1, -1]}, ">= 0"),
        ("embeddings", {"input": {"text": "a"}}, "`input[0]`"),
        ("embeddings", {"input": "a", "dimension": 3}, "did you mean `dimensions`"),
        ("embeddings", {"input": "a", "temperature": 0}, "for embeddings: unknown field"),
        ("rerank", {"documents": ["a"]}, "`query` is missing"),
        ("rerank", {"query": "a", "documents": [1]}, "`documents[0]`"),
        ("chat/completions", {"input": "a"}, "/v1/embeddings"),
        ("chat/completions", {"prompt_token_ids": [1], "dimensions": 2}, "/v1/embeddings"),
    ],
)
def test_a_bad_request_names_its_field(url, body, cause):
    assert cause in str(parsed(url, **body).refusal)


def test_settings_for_every_row_are_checked():
    check_fields({"dimensions": 8, "top_n": 1, "truncate_prompt_tokens": -1})
    with pytest.raises(Refusal, match="encoding_format"):
        check_fields({"encoding_format": "int8"})


def test_no_chat_is_taken_for_a_pooling_row():
    chat = parse_row(json.dumps({"input": None, "prompt": "a"}), {})
    assert (chat.refusal, chat.kind) == (None, "generation")
