"""A Python type as the schema of answers, and as their judge."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from batchmill.protocol.errors import InvalidInput, excerpt

REASONS_SHOWN = 3


class AnswerType:
    """Pydantic reads it, unless it is msgspec's or only msgspec can."""

    def __init__(self, kind: Any) -> None:
        """Raises `InvalidInput` if it gives no JSON schema."""
        self.kind = kind
        self.parse: Callable[[str], Any]
        self.dump: Callable[[Any], Any]  # an instance as JSON values
        self.schema: dict[str, Any]
        is_msgspec = any(isinstance(p, msgspec.Meta | msgspec.StructMeta) for p in _parts(kind, {}))
        errors = []
        for read in (self._read_with_pydantic, self._read_with_msgspec)[is_msgspec:]:
            try:
                read()
                break
            except (TypeError, NameError, RuntimeError, AttributeError) as error:
                errors.append(str(error).partition("\n")[0].partition(". ")[0])
        else:
            raise InvalidInput(
                "a schema is a JSON schema or its path, or a type that Pydantic or msgspec can "
                f"read; {_name_of(kind)} gives no JSON schema: {errors[0]}"
            )
        # Every field is required, since a model that may skip one often does.
        for each in (self.schema, *self.schema.get("$defs", {}).values()):
            if "properties" in each:
                each["required"] = list(each["properties"])

    def _read_with_pydantic(self) -> None:
        import pydantic  # slow to import

        kind = self.kind
        adapter = kind if isinstance(kind, pydantic.TypeAdapter) else None
        if not (adapter or isinstance(kind, type) or get_origin(kind) or hasattr(kind, "__name__")):
            raise TypeError("it is not a type")
        adapter = adapter or pydantic.TypeAdapter(kind)
        describe = getattr(kind, "model_json_schema", adapter.json_schema)
        try:
            self.schema = describe(schema_generator=_generator())
        except TypeError:  # the class has a method of its own
            self.schema = describe()
        self.parse = getattr(kind, "model_validate_json", adapter.validate_json)
        self.dump = functools.partial(
            adapter.dump_python, mode="json", by_alias=True, warnings=False
        )

    def _read_with_msgspec(self) -> None:
        self.schema = msgspec.json.schema(self.kind)
        self.parse, self.dump = msgspec.json.Decoder(self.kind).decode, _as_json_values


def reason_in(error: Exception) -> str:
    """Why a class has rejected an answer."""
    listed = error.errors() if type(error).__module__.startswith("pydantic") else ()  # type: ignore[attr-defined]
    reasons = [
        f"`{'.'.join(map(str, each['loc']))}`: " * bool(each["loc"]) + each["msg"]
        for each in listed[:REASONS_SHOWN]
    ]
    named = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
    return excerpt("; ".join(reasons) or f"{named}{error}" or type(error).__name__, 1000)


def _as_json_values(instance: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(instance))


def _name_of(kind: Any) -> str:
    return str(getattr(kind, "__name__", f"an instance of {type(kind).__name__}"))


def _parts(kind: Any, seen: dict[int, object]) -> Iterator[Any]:
    """A type, and all that it is made of."""
    if id(kind) in seen or hasattr(kind, "model_fields"):
        return
    seen[id(kind)] = kind
    yield kind
    inner = list(get_args(kind))
    if isinstance(kind, type) and (
        dataclasses.is_dataclass(kind) or issubclass(kind, dict | tuple)
    ):
        with suppress(NameError):
            inner += get_type_hints(kind, include_extras=True).values()
    for each in inner:
        yield from _parts(each, seen)


@functools.cache
def _generator() -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class WithDecimals(GenerateJsonSchema):
        """Pydantic lets a decimal be any text."""

        def decimal_schema(self, schema: Any) -> dict[str, Any]:
            found = super().decimal_schema(schema)
            for branch in found.get("anyOf", [found]):
                if branch.get("type") == "string":
                    branch["format"] = "decimal"
            return found

    return WithDecimals
