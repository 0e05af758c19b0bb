"""Every test here runs once over Redis and once over HTTP, with only the environment set."""

import sys

import pytest
import structlog

import batchmill
from batchmill.config import OwnerConfig
from batchmill_router.intake import validation
from tests.support.http import running_api


@pytest.fixture
def base_url(url, monkeypatch):
    """The key's owner is an admin, as is whoever has Redis."""
    monkeypatch.setattr(validation, "POLL_SECONDS", 0.05)
    with running_api(url, "default:secret", owners={"default": OwnerConfig(admin=True)}) as address:
        yield address


@pytest.fixture(params=["redis", "http"])
def client(request, url, monkeypatch):
    if request.param == "http":
        monkeypatch.setenv("BATCHMILL_URL", request.getfixturevalue("base_url"))
        monkeypatch.setenv("BATCHMILL_API_KEY", "secret")
    else:
        monkeypatch.setenv("BATCHMILL_REDIS_URL", url)
    with batchmill.Client() as opened:
        yield opened


@pytest.fixture
def operator(url):
    with batchmill.Client(url) as opened:
        yield opened


@pytest.fixture(autouse=True)
def logs_to_standard_error():
    """As `main` has it."""
    structlog.configure(logger_factory=lambda *_: structlog.PrintLogger(sys.stderr))
    yield
    structlog.reset_defaults()
