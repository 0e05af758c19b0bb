import pytest

from tests.support.toy_engine import ToyEngine


@pytest.fixture
async def toy(built):
    return await ToyEngine(built("thinker")).start(built("thinker"))
