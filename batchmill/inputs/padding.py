"""Parquet gives every struct of a column the fields of all the others, as nulls."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from msgspec import Struct

from batchmill.inputs.request_columns import METADATA, with_metadata
from batchmill.protocol import WRAPPERS

# Under these keys of a request, a null would be shown to the model or be part of a schema.
_FREE_FORM = frozenset(
    {"arguments", "chat_template_kwargs", "json", "logit_bias", "parameters", "schema", *WRAPPERS}
)


class Padded(Struct, frozen=True):
    """A record of Parquet."""

    whole: dict[str, Any]  # as it is stored, for the metadata
    shown: dict[str, Any]  # without the null fields of its structs, for a template
    own: dict[str, Any] = {}  # as Python's values, for a program

    def as_request(self, own: Collection[str]) -> dict[str, Any]:
        """The `own` columns go into its metadata.

        Other nulls stay: they mean an omitted field, and `run` knows a row by its bytes.
        """
        used = {
            name: cell for name, cell in self.whole.items() if cell is not None and name not in own
        }
        if own:
            used[METADATA] = with_metadata(used.get(METADATA), {n: self.whole[n] for n in own})
        return dict(_in_request(used, self.shown))


class _Filled(dict[str, Any]):
    """The fields of a struct that have a value. A template can still ask for the others."""

    def __init__(self, whole: dict[str, Any]) -> None:
        self._whole = whole

    def __missing__(self, name: str) -> Any:
        return self._whole[name]


def unpadder(kind: Any) -> Callable[[Any], Any] | None:
    """What takes the padding out of a value of this Arrow type, if it can have any.

    A null in a map or a list is no padding.
    """
    from pyarrow import types  # slow to import, and only Parquet needs it

    if types.is_struct(kind):
        return partial(_filled, {field.name: unpadder(field.type) for field in kind})
    if types.is_map(kind) and (of_value := unpadder(kind.item_type)):
        return lambda pairs: pairs and {name: of_value(value) for name, value in pairs.items()}
    is_list = types.is_nested(kind) and not (types.is_map(kind) or types.is_union(kind))
    if is_list and (of_item := unpadder(kind.value_type)):
        return lambda items: items and list(map(of_item, items))
    return None


def without_padding(cell: Any, is_padded: bool) -> Any:
    """For a request's cell that is Python's objects, which may or may not have been structs.

    Unless it is known to be padded, a null stays wherever it can mean something.
    """
    if isinstance(cell, list):
        return [without_padding(each, True) for each in cell] if is_padded else cell
    if not isinstance(cell, dict):
        return cell
    filled = _Filled(cell)
    for name, field in cell.items():
        if field is not None or (name in ("const", "default") and not is_padded):
            filled[name] = without_padding(field, is_padded)
    return filled


def _filled(inner: dict[str, Any], struct: dict[str, Any] | None) -> _Filled | None:
    if struct is None:
        return None
    filled = _Filled(struct)
    for name, field in struct.items():
        if field is not None:
            filled[name] = inner[name](field) if inner[name] else field
    return filled


def _in_request(whole: Any, shown: Any) -> Any:
    if whole is shown or not isinstance(whole, dict | list):
        return whole
    if isinstance(whole, list):
        return list(map(_in_request, whole, shown))
    return {
        name: value
        if name == "metadata"
        else (shown[name] if name in _FREE_FORM else _in_request(value, shown[name]))
        for name, value in whole.items()
    }
