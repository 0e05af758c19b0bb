"""The service config."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import yaml
from msgspec import Meta, Struct

from batchmill.config.durations import seconds_in
from batchmill.config.model import Endpoint, ModelConfig, Name
from batchmill.config.owners import OwnerConfig
from batchmill.protocol import InvalidInput, Refusal, check_fields

T = TypeVar("T")

ENDPOINT_KEY_VARIABLE = "BATCHMILL_ENDPOINT_KEY"


class HttpConfig(Struct, frozen=True, forbid_unknown_fields=True):
    host: Name = "127.0.0.1"
    port: Annotated[int, Meta(ge=1, le=65535)] = 8000
    allow_anonymous: bool = False  # listen beyond loopback with no key
    # None: what suits the place where files are kept, which is the storage or else Redis.
    max_upload_bytes: Annotated[int, Meta(ge=1)] | None = None

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}/v1"

    @property
    def console_url(self) -> str:
        """For a browser on this machine, if it listens on every address."""
        url = self.url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        return f"{url.removesuffix('/v1')}/console"


class ServiceConfig(Struct, frozen=True, forbid_unknown_fields=True):
    models: Annotated[dict[Name, ModelConfig], Meta(min_length=1)]
    redis: str | None = None
    storage: Name | None = None  # a folder or an fsspec URL
    retention: str | None = None  # how long to keep a batch after its end; None: until deleted
    http: HttpConfig | None = None  # None: no HTTP API
    owners: dict[Name, OwnerConfig] = {}  # by a key's name; `default` has what others do not set

    def __post_init__(self) -> None:
        if self.retention is not None:
            seconds_in(self.retention)
        taken: set[str] = set()
        for model, config in self.models.items():
            for name in config.names(model):
                if name in taken:
                    raise ValueError(f"the name {name!r} is used twice among models and aliases")
                taken.add(name)
            try:
                check_fields(config.defaults)
            except Refusal as refusal:
                raise ValueError(f"`models.{model}.defaults`: {refusal}") from None

    @property
    def names(self) -> dict[str, str]:
        """Each name that rows may use, and the model that it means."""
        return {name: model for model, c in self.models.items() for name in c.names(model)}

    @property
    def settings_digests(self) -> dict[str, str]:
        """Of each model's `answer_settings`."""
        encode = msgspec.json.Encoder(order="sorted").encode
        return {
            name: hashlib.sha256(encode(model.answer_settings())).hexdigest()[:16]
            for name, model in self.models.items()
        }


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would silently keep only the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in keys[:place]:
                raise yaml.MarkedYAMLError(None, None, f"`{key.value}` is repeated", key.start_mark)
        return super().construct_mapping(node, deep)


def load_config(path: Path) -> ServiceConfig:
    return converted(read_yaml(path), ServiceConfig, str(path))


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return yaml.load(file, _Loader)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise InvalidInput(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def service_config(
    model: str | None,
    path: Path | None,
    engine_args: dict[str, Any] | None = None,
    endpoint: Sequence[str] | None = None,
) -> ServiceConfig:
    """The config in a file, narrowed to `model` if that is given; or one for `model` alone."""
    if path is None and model is None:
        raise InvalidInput("name a model, or a config file that has one")
    alone = {"models": {model: {"source": model}}}
    config = load_config(path) if path else converted(alone, ServiceConfig, "the model's name")
    models = config.models
    if model is not None:
        if model not in config.names:
            raise InvalidInput(f"{path} has no model {model!r}; it has {', '.join(config.names)}")
        models = {config.names[model]: models[config.names[model]]}
    if endpoint and len(models) > 1:
        raise InvalidInput(f"an endpoint serves one model; choose among {', '.join(models)}")
    try:
        models = {name: _with(entry, engine_args or {}, endpoint) for name, entry in models.items()}
    except ValueError as error:
        raise InvalidInput(str(error)) from None
    return msgspec.structs.replace(config, models=models)


def _with(
    model: ModelConfig, engine_args: dict[str, Any], urls: Sequence[str] | None
) -> ModelConfig:
    given: dict[str, Any] = {"engine": model.engine | engine_args}
    if urls:  # a key that the config names is for the config's URLs
        key = ENDPOINT_KEY_VARIABLE if os.environ.get(ENDPOINT_KEY_VARIABLE) else None
        named = model.endpoint.model if model.endpoint else None
        given["endpoint"] = Endpoint(list(urls), key, named)
    return ModelConfig(**msgspec.structs.asdict(model) | given)


def converted(document: object, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        cause = re.sub(r"`\$\.?", "`", str(error))
        raise InvalidInput(f"{where}: {cause}") from error
