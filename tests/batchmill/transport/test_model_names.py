import pytest

from batchmill import InvalidInput, RowFailed, ServiceError
from tests.support.queue import Rig, json_lines, row


def test_a_service_of_several_models_lists_them_and_names_them_when_one_is_needed(url, client, cli):
    Rig(url, {"m": "m", "alias": "m", "large": "large"})
    assert cli("models").stdout == "alias\nlarge\nm\n"
    assert json_lines(cli("models", "--json").stdout)[0] == {"model": "alias"}
    names = "knows 'alias', 'large', 'm'"
    with pytest.raises(InvalidInput, match=f"{names}; give one with --model"):
        cli("ask", "hi")
    with pytest.raises(RowFailed, match=names):
        client.generate(row("hi"))
    for result in client.submit([row("hi"), row("hi", model="nope")]).results():
        assert names in result.error.message


def test_models_says_when_no_service_runs(url, cli):
    with pytest.raises(ServiceError, match="no service is running"):
        cli("models", "--url", url)
