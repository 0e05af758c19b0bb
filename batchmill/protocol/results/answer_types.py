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
        own = kind if isinstance(kind, type) else None  # `Annotated` passes its class's methods on
        describe = getattr(own, "model_json_schema", adapter.json_schema)
        try:
            self.schema = describe(schema_generator=_generator())
        except TypeError:  # the class has a method of its own
            self.schema = describe()
        self.parse = getattr(own, "model_validate_json", adapter.validate_json)

    def _read_with_msgspec(self) -> None:
        self.schema = msgspec.json.schema(self.kind)
        self.parse = msgspec.json.Decoder(self.kind).decode


def reason_in(error: Exception) -> str:
    """Why a class has rejected an answer."""
    listed = error.errors() if type(error).__module__.startswith("pydantic") else ()  # type: ignore[attr-defined]
    reasons = [
        f"`{'.'.join(map(str, each['loc']))}`: " * bool(each["loc"]) + each["msg"]
        for each in listed[:REASONS_SHOWN]
    ]
    named = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
    return excerpt("; ".join(reasons) or f"{named}{error}" or type(error).__name__, 1000)


def values_of(instance: Any) -> Any:
    """What validators made of an answer, under the answer's keys. No serializer runs."""
    import pydantic_core

    kind = type(instance)
    if isinstance(instance, dict):
        return {str(values_of(key)): values_of(value) for key, value in instance.items()}
    if isinstance(instance, list | tuple):
        return list(map(values_of, instance))
    if getattr(kind, "__pydantic_root_model__", False):
        return values_of(instance.root)
    if fields := getattr(kind, "__pydantic_fields__", None):
        aliases = {name: field.validation_alias for name, field in fields.items()}
        keys = {name: key if isinstance(key, str) else name for name, key in aliases.items()}
    elif isinstance(instance, msgspec.Struct):
        keys = dict(zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True))
    elif dataclasses.is_dataclass(instance):
        keys = {field.name: field.name for field in dataclasses.fields(instance)}
    elif hasattr(instance, "get_secret_value"):
        return values_of(instance.get_secret_value())
    elif isinstance(instance, bytes | set | frozenset):
        raise TypeError("only the answer has their spelling and order")
    else:
        return pydantic_core.to_jsonable_python(instance)
    found = {}
    for name, key in keys.items():
        with suppress(TypeError, ValueError):  # then the answer's own value stands
            found[key] = values_of(getattr(instance, name))
    return found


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

    class ForAnswers(GenerateJsonSchema):
        def dict_schema(self, schema: Any) -> dict[str, Any]:
            """Pydantic asks for an enum's numbers as keys, which JSON can only write as texts."""
            found = super().dict_schema(schema)
            names = self.resolve_ref_schema(found.get("propertyNames", {})).get("enum", ())
            if not all(isinstance(name, str) for name in names):
                found["propertyNames"] = {"enum": list(map(str, names))}
            return found

        def decimal_schema(self, schema: Any) -> dict[str, Any]:
            """Pydantic lets it be any text."""
            found = super().decimal_schema(schema)
            for branch in found.get("anyOf", [found]):
                if branch.get("type") == "string":
                    branch["format"] = "decimal"
            return found

    return ForAnswers
