import httpx
import pytest

from tests.support.http import ADA


@pytest.mark.parametrize("path", ["/tokenize", "/detokenize"])
def test_a_request_needs_a_key_a_known_model_and_json(base_url, path):
    url = base_url.replace("/v1", path)
    assert httpx.post(url, json={}).status_code == 401
    unknown = httpx.post(url, json={"model": "nope"}, headers=ADA)
    assert (unknown.status_code, "it knows 'alias', 'm'" in unknown.text) == (404, True)
    for body in (b"", b"[]", b"\xff", b'{"model": 1}', b'{"a": ' + b"[" * 99_999):
        assert httpx.post(url, content=body, headers=ADA).status_code == 400
