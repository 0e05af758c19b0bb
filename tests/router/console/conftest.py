import pytest

import batchmill
from batchmill.config import OwnerConfig
from tests.router.api.conftest import url  # noqa: F401
from tests.support.browser import tabs
from tests.support.http import KEYS, running_api

OWNERS = {"ops": OwnerConfig(admin=True), "ada": OwnerConfig(tokens_per_day=100_000)}


@pytest.fixture
def base_url(url):  # noqa: F811
    with running_api(url, f"{KEYS},ops:ops-secret", owners=OWNERS) as address:
        yield address


@pytest.fixture
def ada(base_url, rig):
    with batchmill.Client(base_url, api_key="ada-secret") as client:
        yield client


@pytest.fixture
def visit(base_url, rig):
    with tabs(base_url) as opener:
        yield opener
