"""What makes a model's results what they are, as against how fast they come."""

import hashlib
import os
from pathlib import Path

import msgspec

from batchmill.config import ModelConfig
from batchmill_workers.profile import locate_for, revision_of


def identity_of(model: ModelConfig) -> str:
    """A digest that changes with the model's files and settings, but not with its capacity."""
    given = model.answer_settings()
    settings = {
        "source": revision_of(locate_for(model)),
        "adapters": {
            name: revision_of(locate_for(model, at)) for name, at in model.adapters.items()
        },
        "engine": {name: [value, _contents(value)] for name, value in given["engine"].items()},
        "profile": {name: [value, _contents(value)] for name, value in given["profile"].items()},
        "defaults": model.defaults,
    }
    return hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()


def _contents(value: object) -> str | None:
    """The state of the file or folder that a setting names, if it names one."""
    # Unlike pathlib, os.path takes any text, such as a whole template, without raising.
    if not isinstance(value, str) or not os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111
        return None
    path = Path(value).expanduser()
    return revision_of(path) if path.is_dir() else hashlib.sha256(path.read_bytes()).hexdigest()
