"""The Arrow types of an input's columns, which a batch keeps so that they come back as they were.

Each row names those of its own page, as a serialized schema. A batch stores what they all fit.
"""

import base64
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from batchmill.inputs.arrow_kinds import is_binary, is_list, is_text

TYPES_LABEL = "input_types"  # the schema, in base64
MAX_CATEGORY_BYTES = 16 << 10  # of a column, for their order to be kept

# Keys of a field's metadata.
CATEGORIES = b"batchmill:categories"  # a dictionary's values in their order, as JSON
UNTYPED = b"batchmill:untyped"  # no one type holds its cells as they are

# The one key of the stored schema's metadata. By library and column, it has what that library
# noted for restoring a type of its own, such as `Int64` or `ClassLabel`.
NOTES = b"batchmill:notes"
Notes = dict[str, dict[str, Any]]


class InputTypes:
    """Gathers the types of all that an input's rows came from."""

    def __init__(self) -> None:
        self._latest = b""
        self._fields: dict[str, Any] = {}
        self._notes: Notes = {}
        self._is_mixed = False  # whether some rows have none, such as those of a CSV

    def add(self, serialized: bytes) -> None:
        self._is_mixed |= not serialized
        if self._is_mixed or serialized == self._latest:
            return
        schema = schema_from(serialized)
        noted = _notes_in(schema.metadata or {})
        self._notes = _common_notes(self._notes, noted) if self._latest else noted
        self._latest = serialized
        spellings = {name.casefold(): name for name in self._fields.keys() - schema.names}
        for field in schema:
            name = (
                field.name if field.name in self._fields else spellings.get(field.name.casefold())
            )
            known = self._fields.get(name or "")
            self._fields[name or field.name] = field if known is None else _common(known, field)

    def gathered(self) -> bytes | None:
        """All that was added, as one schema that another can `add`. None if nothing was."""
        if self._is_mixed or not self._latest:
            return b"" if self._is_mixed else None
        return serialized(self._fields.values(), {NOTES: json.dumps(self._notes)})

    def labels(self) -> dict[str, str]:
        if self._is_mixed or not self._fields:
            return {}
        typed = (field for field in self._fields.values() if UNTYPED not in (field.metadata or ()))
        return {
            TYPES_LABEL: base64.b64encode(
                serialized(typed, {NOTES: json.dumps(self._notes)})
            ).decode()
        }


def serialized(fields: Iterable[Any], metadata: Any = None) -> bytes:
    import pyarrow  # slow to import, and only tables need it

    return bytes(pyarrow.schema(fields, metadata).serialize())


def types_in(labels: Mapping[str, Any]) -> bytes:
    return base64.b64decode(labels.get(TYPES_LABEL, ""))


def schema_from(serialized: bytes) -> Any:
    import pyarrow.ipc

    if not serialized:
        return pyarrow.schema([])
    return pyarrow.ipc.read_schema(pyarrow.py_buffer(serialized))


def forms_in(array: Any) -> tuple[list[Any], list[Any]]:
    """The plain and the exact forms of its cells."""
    from batchmill.inputs.arrow_cells import forms_of  # which imports Arrow

    return forms_of(array)


def field_for(name: str, array: Any, declared: Any = None) -> Any:
    """`array` is None if the cells have no type. `declared` is the table's own field, if any."""
    import pyarrow

    if array is None:
        return pyarrow.field(name, pyarrow.null(), metadata={UNTYPED: b""})
    field = pyarrow.field(name, array.type) if declared is None else declared.with_type(array.type)
    if pyarrow.types.is_dictionary(kind := array.type):
        if is_text(kind.value_type) and array.dictionary.nbytes <= MAX_CATEGORY_BYTES:
            listed = json.dumps(array.dictionary.drop_null().to_pylist())
            field = field.with_metadata((field.metadata or {}) | {CATEGORIES: listed})
        else:  # whose order is not kept
            field = field.with_type(pyarrow.dictionary(kind.index_type, kind.value_type))
    return field.with_name(name)


def _notes_in(metadata: dict[bytes, bytes]) -> Notes:
    notes: Notes = json.loads(metadata.get(NOTES, "{}"))
    with suppress(LookupError, ValueError, TypeError):
        notes["pandas"] = {
            each["name"]: each
            for each in json.loads(metadata[b"pandas"])["columns"]
            # pandas cannot read its own note on a nested type of Arrow's.
            if each["name"] == each["field_name"] and "<" not in each["numpy_type"]
        }
    with suppress(LookupError, ValueError, TypeError):
        notes["huggingface"] = dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    return notes


def _common_notes(one: Notes, other: Notes) -> Notes:
    return {
        library: {name: note for name, note in notes.items() if other[library].get(name) == note}
        for library, notes in one.items()
        if library in other
    }


def _common(one: Any, other: Any) -> Any:
    import pyarrow

    if one.equals(other := other.with_name(one.name), check_metadata=True):
        return one
    are_typed = all(UNTYPED not in (each.metadata or ()) for each in (one, other))
    if are_typed and _are_alike(one.type, other.type):
        if pyarrow.types.is_dictionary(one.type) and pyarrow.types.is_dictionary(other.type):
            return _common_dictionary(one, other)
        with suppress(pyarrow.ArrowException):
            schemas = [pyarrow.schema([one]), pyarrow.schema([other])]
            return pyarrow.unify_schemas(schemas, promote_options="permissive")[0]
    return field_for(one.name, None)


def _common_dictionary(one: Any, other: Any) -> Any:
    """The two may have more values between them than either's indices can count."""
    import pyarrow

    metadata, kind = dict(one.metadata or {}), one.type
    lists = [metadata.pop(CATEGORIES, None), (other.metadata or {}).get(CATEGORIES)]
    listed = list(
        dict.fromkeys(value for each in filter(None, lists) for value in json.loads(each))
    )
    if is_known := all(lists) and len(text := json.dumps(listed)) <= 2 * MAX_CATEGORY_BYTES:
        metadata[CATEGORIES] = text
    if kind.bit_width < 32 and not (is_known and len(listed) <= 1 << kind.bit_width - 1):
        kind = pyarrow.dictionary(pyarrow.int32(), kind.value_type, kind.ordered)
    if not is_known:
        kind = pyarrow.dictionary(kind.index_type, kind.value_type)
    return pyarrow.field(one.name, kind, metadata=metadata)


def _are_alike(one: Any, other: Any) -> bool:
    """Whether a wider type keeps the values of both, as a double would not those of an int64."""
    from pyarrow import types

    if one == other or types.is_null(one) or types.is_null(other):
        return True
    if types.is_struct(one) and types.is_struct(other):
        return all(
            _are_alike(field.type, rival[field.name].type)
            if field.name in rival.names
            else field.nullable
            for own, rival in ((one, other), (other, one))
            for field in own
        )
    if any(is_kind(one) and is_kind(other) for is_kind in (is_list, types.is_dictionary)):
        return _are_alike(one.value_type, other.value_type)
    if types.is_integer(one) and types.is_integer(other):
        is_signed = types.is_signed_integer(one) or types.is_signed_integer(other)
        return not (is_signed and "uint64" in (str(one), str(other)))
    kinds = (is_text, is_binary, types.is_floating, types.is_decimal, types.is_timestamp)
    return any(is_kind(one) and is_kind(other) for is_kind in kinds)
