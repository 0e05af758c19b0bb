import functools

import pytest

from tests.output import scripted_model
from tests.output.kit import OWN, Parrot, shared


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Gives a model folder a tokenizer: one of ours by name, or else a shared one."""
    root = tmp_path_factory.mktemp("built")

    @functools.cache
    def build(name):
        metadata = OWN / name if (OWN / name).exists() else shared("models", name)
        scripted_model.build(metadata, root / name)
        return root / name

    return build


@pytest.fixture
def parrot(built):
    """Starts a responder whose engine says what it is told to."""

    async def start(model="thinker", **config):
        return await Parrot(built(model)).start(built(model), **config)

    return start
