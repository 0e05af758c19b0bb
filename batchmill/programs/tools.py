"""Python functions as a model's tools: describing them, and answering their calls."""

import inspect
from functools import partial
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

import msgspec

from batchmill.programs.canonical import canonical_json
from batchmill.programs.failures import cause_in
from batchmill.programs.recorded import DIGEST, FunctionKey
from batchmill.programs.row_work import RowWork
from batchmill.programs.signatures import Memo, read_docstring, resolved, type_key, unwrapped
from batchmill.programs.steps import json_of_value
from batchmill.programs.threads import UserThreads
from batchmill.protocol import AnswerType, InvalidInput, excerpt, reason_in

TOOL_ERROR_FLAG = "tool_error"


class _ToolRaised(Exception):
    """Takes a tool's exception past the recording of its step."""


class FunctionTool:
    def __init__(self, function: Any, types: Memo, program_module: str | None = None) -> None:
        inner, _, bound = unwrapped(function)
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        if not callable(function) or self.name == "<lambda>":
            what = "a lambda" if callable(function) else f"a value of the type {self.name}"
            raise InvalidInput(f"a tool is a function with a name, from `def`, and not {what}")
        self._function = function
        self._key = FunctionKey(function, program_module)
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            raise InvalidInput(f"the tool `{self.name}` has no signature; wrap it") from None
        self._types: dict[str, AnswerType] = {}
        self._required: list[str] = []
        description, notes = read_docstring(inspect.getdoc(inner) or "")
        properties: dict[str, Any] = {}
        definitions: dict[str, Any] = {}
        for name, parameter in self._signature.parameters.items():
            if name in bound or parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                continue
            try:
                kind = resolved(parameter.annotation, inner)
                self._types[name] = types.get(type_key(kind), partial(AnswerType, kind))
            except (NameError, InvalidInput) as error:
                raise InvalidInput(
                    f"the model cannot be told the type of `{name}` in the tool `{self.name}`: "
                    f"{str(error).rpartition('; ')[2]}. Annotate it with a type that JSON can "
                    "hold, or give its value with `functools.partial`"
                ) from None
            properties[name] = _property(self._types[name], parameter.default, notes.get(name))
            for title, schema in properties[name].pop("$defs", {}).items():
                if definitions.setdefault(title, schema) != schema:
                    raise InvalidInput(f"the tool `{self.name}` takes two classes named {title}")
            if parameter.default is Parameter.empty:
                self._required.append(name)
        schema = {"type": "object", "properties": properties, "required": self._required}
        schema |= {"$defs": definitions} if definitions else {}
        # Some chat templates cannot do without a description.
        about = {"name": self.name, "description": description, "parameters": schema}
        self.definition = {"type": "function", "function": about}

    async def answer(self, arguments: str, work: RowWork, threads: UserThreads) -> str:
        """What the model is told: the function's value, or what went wrong."""
        try:
            given = msgspec.json.decode(arguments, type=dict[str, Any])
            args, kwargs = self._converted(given)
        except (ValueError, msgspec.DecodeError) as error:
            return f"Error: wrong arguments for {self.name}: {error}"

        async def compute() -> bytes:
            try:
                value = await threads.call(self._function, *args, **kwargs)
            except Exception as error:
                raise _ToolRaised(cause_in(error)) from None
            try:
                return json_of_value(value)
            except (TypeError, ValueError, RecursionError) as error:
                raise InvalidInput(
                    f"the tool `{self.name}` must return a text, or what can be written as JSON: "
                    f"{excerpt(str(error), 300)}"
                ) from None

        key = canonical_json(given | {DIGEST: self._key.digest(work.values_digest)})
        try:
            text = await work.step(self.name, key, compute)
        except _ToolRaised as error:
            work.flags.add(TOOL_ERROR_FLAG)  # or only the model would hear that a server is down
            return f"Error: {error}"
        return msgspec.json.decode(text, type=str) if text[:1] == b'"' else text.decode()

    def _converted(self, given: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        problems = [f"`{name}` is missing" for name in self._required if name not in given]
        values = {}
        for name, value in given.items():
            if name not in self._types:
                problems.append(f"it has no parameter `{excerpt(name)}`")
                continue
            try:
                values[name] = self._types[name].parse(msgspec.json.encode(value).decode())
            except Exception as error:  # a class's own validators can raise anything
                # Models write null for an argument that they mean to leave out.
                if value is not None or name in self._required:
                    problems.append(f"`{name}`: {reason_in(error)}")
        if problems:
            raise ValueError("; ".join(problems))
        parameters = self._signature.parameters.values()
        by_position = (each for each in parameters if each.kind is Parameter.POSITIONAL_ONLY)
        return [values.pop(each.name, each.default) for each in by_position], values


def _property(judge: AnswerType, default: object, note: str | None) -> dict[str, Any]:
    schema = dict(judge.schema)
    extras = get_args(judge.kind)[1:] if get_origin(judge.kind) is Annotated else ()
    if note := next((each for each in extras if isinstance(each, str)), note):
        schema["description"] = note
    if type(default) in (str, int, float, bool):
        schema["default"] = default
    return schema
