import pytest
from typer.testing import CliRunner

from batchmill.cli import app
from tests.output.conftest import built  # noqa: F401
from tests.spine.conftest import client, raw, redis_server, rig, served, url  # noqa: F401


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    """Runs a command in this process. An error that `main` would print is raised."""
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
