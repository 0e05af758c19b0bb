"""Lists what users' programs and files can depend on, one fact a line.

At a release, save the list for later releases to be held to:

    python -m tests.compatibility.surface > tests/compatibility/releases/COMMIT.txt
"""

import inspect
import json
import pkgutil

import msgspec
import typer
import yaml

import batchmill
from batchmill.cli import app
from batchmill.config import KEY_VARIABLE, REDIS_VARIABLE, URL_VARIABLE, ServiceConfig
from batchmill.config.model import ModelConfig
from batchmill.protocol.requests.bad_fields import IGNORED
from batchmill.protocol.requests.request import ChatRequest
from batchmill.protocol.results.result import FLAGS
from batchmill_router import cluster
from batchmill_router.api.app import create_app
from batchmill_router.api.http.keys import KEYS_FILE_VARIABLE, KEYS_VARIABLE, Keys
from batchmill_router.api.routes import actions
from batchmill_router.api.routes import batches as batch_routes
from batchmill_router.dispatch.metrics import SERIES
from tests.support.queue import ROOT

IMPORT_PATHS = (
    "batchmill.cli:main",
    "batchmill_router.cluster:application",
    "batchmill_router.api.pacing.proxy_middleware",
)
PROTOCOLS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__add__", "__sub__")


def signature(name, function):
    """A new optional argument adds a line. Any other change takes one away."""
    parameters = list(inspect.signature(function).parameters.values())
    required = [p.name for p in parameters if p.default is p.empty]
    awaited = "async " if inspect.iscoroutinefunction(function) else ""
    yield f"{awaited}{name}({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.default is not parameter.empty:
            where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {position}"
            yield f"{name} takes {parameter.name}={parameter.default!r}, {where}"


def members(name, kind):
    for base in kind.__mro__[1:-1]:
        if not base.__module__.startswith("msgspec"):
            yield f"{name} is a {base.__name__}"
    fields = getattr(kind, "__struct_fields__", ())
    if fields:
        yield from signature(name, kind)
    for member, value in vars(kind).items():
        if member.startswith("_") and member not in PROTOCOLS:
            continue
        if member == "__init__" and name.endswith("Batch"):
            continue  # only a client makes one
        if inspect.isfunction(value):
            yield from signature(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}"


def python():
    for name in batchmill.__all__:
        value = getattr(batchmill, name)
        yield from members(name, value) if inspect.isclass(value) else signature(name, value)
    for path in IMPORT_PATHS:
        yield from signature(path, pkgutil.resolve_name(path))


def commands():
    top = typer.main.get_command(app)
    for name, command in {"batchmill": top, **top.commands}.items():
        names = [p.opts[0] if p.opts[0].startswith("-") else f"{p.nargs}" for p in command.params]
        required = [n for n, p in zip(names, command.params, strict=True) if p.required]
        yield f"{name} needs {sorted(required, key=len)}"
        for option in command.params:
            kind = "flag" if getattr(option, "is_flag", False) else "value"
            for spelling in (*option.opts, *option.secondary_opts):
                if spelling.startswith("-"):
                    repeats = ", repeatable" * option.multiple
                    yield f"{name} {spelling}: {kind}{repeats}, default {option.default}"


def keys(path, kind):
    """Every key below a msgspec type, with its default."""
    if isinstance(kind, msgspec.inspect.StructType):
        yield f"{path} needs {[field.encode_name for field in kind.fields if field.required]}"
        for field in kind.fields:
            simple = isinstance(field.default, str | int | float | None)
            yield f"{path}.{field.encode_name}" + (f" = {field.default!r}" if simple else "")
            yield from keys(f"{path}.{field.encode_name}", field.type)
    elif isinstance(kind, msgspec.inspect.LiteralType):
        yield from (f"{path} can be {value!r}" for value in kind.values)
    for inner in getattr(kind, "types", ()):
        yield from keys(path, inner)
    for container in ("item_type", "value_type"):
        if hasattr(kind, container):
            yield from keys(f"{path}.*", getattr(kind, container))


def keys_of(path, struct):
    return keys(path, msgspec.inspect.type_info(struct))


def routes():
    api = create_app(ServiceConfig({"m": ModelConfig("m")}), "redis://127.0.0.1:1", Keys(""))
    for path, methods in api.openapi()["paths"].items():
        for method, about in methods.items():
            route, parameters = f"{method.upper()} {path}", about.get("parameters", [])
            yield f"{route} needs {sorted(each['name'] for each in parameters if each['required'])}"
            for each in parameters:
                default = each["schema"].get("default")
                default = None if default == "" else default  # in a query, both say nothing
                yield f"{route} {each['in']} {each['name']}, default {default}"
    yield from keys_of("POST /v1/batches body", batch_routes.CreateBatchBody)
    yield from keys_of("POST /v1/batches/{id}/retry body", actions.RetryBody)


def serve_arguments():
    """The config's keys are listed apart."""
    found = keys_of("args", cluster.Arguments)
    return (fact for fact in found if not fact.startswith("args.config."))


def chart():
    def allowed(path, schema):
        for name, inner in schema.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from allowed(f"{path}.{name}", inner)
        if isinstance(schema.get("additionalProperties"), dict):
            yield from allowed(f"{path}.*", schema["additionalProperties"])

    def defaults(path, value):
        if isinstance(value, dict):
            for name, inner in value.items():
                yield from defaults(f"{path}.{name}", inner)
        else:
            yield f"{path} = {json.dumps(value)}"

    folder = ROOT / "helm/batchmill"
    yield from allowed("values", json.loads((folder / "values.schema.json").read_text()))
    yield from defaults("values", yaml.safe_load((folder / "values.yaml").read_text()))


def facts():
    parts = {
        "python": python(),
        "command": commands(),
        "route": routes(),
        "config": keys_of("config", ServiceConfig),
        "serve": serve_arguments(),
        "chart": chart(),
        "request": [*keys_of("body", ChatRequest), *(f"body.{name}" for name in IGNORED)],
        "flag": FLAGS,
        "metric": SERIES,
        "environment": (
            REDIS_VARIABLE,
            URL_VARIABLE,
            KEY_VARIABLE,
            KEYS_VARIABLE,
            KEYS_FILE_VARIABLE,
        ),
    }
    return sorted({f"{part}: {fact}" for part, found in parts.items() for fact in found})


if __name__ == "__main__":
    print(*facts(), sep="\n")
