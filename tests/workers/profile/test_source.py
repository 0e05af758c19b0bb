import http.server
import json
import threading
from functools import partial
from hashlib import md5
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from batchmill.config import ModelConfig
from batchmill.protocol.errors import ServiceError
from batchmill_workers.profile.source import locate, locate_for, revision_of
from tests.support.models import altered


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("./no/such/folder", "does not exist"),
        ("nobody/nothing", "hub"),
        (__file__, "is a file"),
        ("s3://bucket/model", "is a URL, which is not supported"),
        ("some/model:Q4_K_M", "GGUF, which is not supported"),
    ],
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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves some files as the repository some/model, to those who have the token."""
    files, commit = {}, "a" * 40

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            listed = [
                {"type": "file", "path": name, "size": len(text), "oid": md5(text).hexdigest()}
                for name, text in files.items()
            ]
            about = listed if "/tree/" in path else {"id": "some/model", "sha": commit}
            body = files.get(path.partition(f"/resolve/{commit}/")[2], json.dumps(about).encode())
            self.send_response(200 if self.headers["authorization"] == "Bearer hf_a" else 404)
            self.send_header("x-repo-commit", commit)
            self.send_header("etag", md5(body).hexdigest())
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield files
        server.shutdown()


def test_only_the_files_that_load_are_fetched_and_only_those_are_needed_offline(hub, monkeypatch):
    needed = ["config.json", "adapter_model.safetensors", "additional_chat_templates/a.jinja"]
    needed += ["2_Dense/config.json", "2_Dense/model.safetensors"]
    others = ["original/tokenizer.model", "checkpoint-5/optimizer.pt", "optimizer.pt", "a/b.bin"]
    hub |= {name: name.encode() for name in (*needed, *others)}
    hub["modules.json"] = b'[{"type": "a.Transformer"}, {"type": "a.Dense", "path": "2_Dense"}]'
    model = ModelConfig("some/model", {"hf_token": "hf_a"})
    folder = locate_for(model, weights=True)
    here = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    assert here == {*needed, "modules.json"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate_for(model, weights=True) == folder
    (folder / "2_Dense/config.json").unlink()
    with pytest.raises(ServiceError, match=r"only partly in the hub's cache.*2_Dense/config.json"):
        locate_for(model)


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
