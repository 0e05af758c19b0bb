import http.server
import threading
from functools import partial

import pytest
from huggingface_hub import constants

from batchmill.protocol.errors import ServiceError
from batchmill_workers.profile.source import locate, revision_of
from tests.support.models import altered


@pytest.mark.parametrize(
    ("source", "says"),
    [("./no/such/folder", "does not exist"), ("nobody/nothing", "hub"), (__file__, "is a file")],
)
def test_a_source_that_is_not_there_is_named(source, says):
    with pytest.raises(ServiceError, match=f"{source}.*{says}"):
        locate(source)


def test_a_hub_that_answers_with_an_error_is_not_called_unreachable(tmp_path, monkeypatch):
    nothing = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), nothing) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(ServiceError, match="answered 404 for /api/models/nobody/nothing"):
            locate("nobody/nothing")
        hub.shutdown()


def test_a_folders_revision_follows_its_content_alone(tmp_path):
    one, two = altered("plain", tmp_path / "a"), altered("plain", tmp_path / "b")
    for folder in (one, two):
        (folder / "model.safetensors").write_bytes(b"weights")
    (two / "answers.json").write_text("{}")
    assert revision_of(one) == revision_of(two)
    (two / "model.safetensors").write_bytes(b"weighty")
    assert revision_of(one) != revision_of(two)
    before = revision_of(one)
    (one / "chat_template.jinja").write_text("{{ messages }}")
    assert revision_of(one) != before
