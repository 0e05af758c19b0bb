import pytest

from batchmill.config.model import ModelConfig
from batchmill.config.service import HttpConfig, ServiceConfig
from batchmill.protocol.errors import InvalidInput
from batchmill_router.api import check_exposure
from batchmill_router.api.http.keys import KEYS_VARIABLE, Keys
from tests.support.queue import MODEL


def test_keys_are_read_as_a_secret_file_or_a_list_holds_them():
    keys = Keys(" ada:one, ada : two:2\r\n\nbob:three,\n")
    assert list(map(keys.owner_of, ["one", "two:2", "three", "", "ada"])) == [
        *("ada", "ada", "bob"),
        *(None, None),
    ]


@pytest.mark.parametrize("text", ["hush", "ada:", ":hush", "ada:hush bob:x", "ada:hush,bob:hush"])
def test_malformed_keys_are_refused_without_being_shown(text):
    with pytest.raises(InvalidInput, match=f"of {KEYS_VARIABLE}") as refusal:
        Keys(text)
    assert "hush" not in str(refusal.value)


def test_only_a_key_or_an_outright_order_opens_another_address(monkeypatch):
    def check(**http):
        check_exposure(ServiceConfig({"m": ModelConfig(MODEL)}, http=HttpConfig(**http)))

    monkeypatch.setenv(KEYS_VARIABLE, " \n")
    for host in ("0.0.0.0", "::", "batchmill.example"):
        with pytest.raises(InvalidInput, match="--allow-anonymous"):
            check(host=host)
    check(host="::1")
    check(host="0.0.0.0", allow_anonymous=True)
    monkeypatch.setenv(KEYS_VARIABLE, "ada:secret")
    check(host="0.0.0.0")
