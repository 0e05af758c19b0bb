import socket

from typer.testing import CliRunner

from batchmill.cli import app
from batchmill_router.api.http.keys import KEYS_VARIABLE
from tests.support.queue import MODEL


def test_serve_names_a_mistake_before_it_starts_anything(tmp_path, monkeypatch):
    def failure(*flags):
        result = CliRunner().invoke(app, ["serve", "--model", MODEL, *flags])
        return f"{result.exception} {result.output}"

    monkeypatch.delenv(KEYS_VARIABLE, raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert "--port" in failure("--host", "localhost")
    assert KEYS_VARIABLE in failure("--port", "8000", "--host", "0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in failure("--port", str(taken.getsockname()[1]))
    assert list(tmp_path.iterdir()) == []
