"""The input's columns in a Parquet output, with the types that they came with."""

import io
import json
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet
from pyarrow import types

from batchmill.inputs import CATEGORIES, NOTES, is_text, schema_from
from batchmill.outputs.arrays import array_of, with_parts
from batchmill.protocol import BatchmillError


class UnfitColumn(BatchmillError):
    """The type that its shards have in common cannot hold a value. It has the column's name."""


class TypedInput:
    def __init__(self, serialized: bytes) -> None:
        """A column of a type that Parquet lacks is left out, and is written as JSON would be."""
        self._schema = schema_from(serialized)
        fields = [field.with_type(_as_stored(field.type)) for field in self._schema]
        fields = fields if _can_write(fields) else [each for each in fields if _can_write([each])]
        self.fields = {field.name: field for field in fields}

    def field(self, name: str, shown_as: str) -> Any:
        """It can hold a null, as a row that was too large to read has."""
        metadata = dict(self.fields[name].metadata or {})
        metadata.pop(CATEGORIES, None)
        return pyarrow.field(shown_as, self.fields[name].type, metadata=metadata or None)

    def array(self, name: str, exact: list[Any]) -> Any:
        """Raises `UnfitColumn`."""
        field = self.fields[name]
        listed = types.is_dictionary(field.type) and (field.metadata or {}).get(CATEGORIES)
        try:
            return _coded(exact, field.type, listed) if listed else array_of(exact, field.type)
        except (
            pyarrow.ArrowException,
            ArithmeticError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise UnfitColumn(name) from error

    def metadata(self, shown_as: dict[str, str]) -> dict[str, str]:
        """From this, pandas and Hugging Face restore types of their own."""
        notes = {
            library: {shown_as[name]: note for name, note in its.items() if name in shown_as}
            for library, its in json.loads((self._schema.metadata or {}).get(NOTES, "{}")).items()
        }
        found: dict[str, Any] = {}
        if features := notes.get("huggingface"):
            found["huggingface"] = {"info": {"features": features}}
        if noted := notes.get("pandas"):
            columns = [note | {"name": name, "field_name": name} for name, note in noted.items()]
            found["pandas"] = {"index_columns": [], "column_indexes": [], "columns": columns}
        return {library: json.dumps(each) for library, each in found.items()}


def _coded(exact: list[Any], kind: Any, listed: bytes) -> Any:
    known = dict.fromkeys([*json.loads(listed), *(each for each in exact if each is not None)])
    values, dictionary = (pyarrow.array(each, kind.value_type) for each in (exact, known))
    indices = pyarrow.compute.index_in(values, dictionary).cast(kind.index_type)
    return pyarrow.DictionaryArray.from_arrays(indices, dictionary, ordered=kind.ordered)


def _as_stored(kind: Any, is_nested: bool = False) -> Any:
    """Parquet gives back only a dictionary of texts or bytes, and fails on nested views."""
    if types.is_dictionary(kind):
        is_kept = is_text(values := kind.value_type) or types.is_binary(values)
        return kind if is_kept else _as_stored(values, is_nested)
    if is_nested and (types.is_string_view(kind) or types.is_binary_view(kind)):
        return pyarrow.string() if types.is_string_view(kind) else pyarrow.binary()
    if isinstance(kind, pyarrow.BaseExtensionType):
        return kind
    return with_parts(kind, lambda part: _as_stored(part, is_nested=True))


def _can_write(fields: list[Any]) -> bool:
    try:
        columns = [array_of([], field.type) for field in fields]
        pyarrow.parquet.write_table(
            pyarrow.table(columns, schema=pyarrow.schema(fields)), io.BytesIO()
        )
    except (pyarrow.ArrowException, OSError):
        return False
    return True
