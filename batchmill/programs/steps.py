"""A recorded step: what it is kept under, and its value as JSON and back."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import msgspec

from batchmill.programs.canonical import canonical, canonical_json
from batchmill.programs.recorded import DIGEST, FunctionKey
from batchmill.programs.signatures import resolved
from batchmill.protocol import AnswerType, InvalidInput, Result, excerpt


class StepFunction:
    def __init__(self, function: Any, program_module: str | None) -> None:
        if not callable(function):
            raise InvalidInput(
                "`step` takes a function and then its arguments, as in `llm.step(fetch, url)`, "
                f"and not a value of the type {type(function).__name__}"
            )
        self.name: str = getattr(function, "__qualname__", type(function).__qualname__)
        if self.name.endswith("<lambda>"):
            raise InvalidInput(
                "a step is recorded under its function's name, and a lambda has none; "
                "define it with `def`, and give its arguments to `step`"
            )
        self._key = FunctionKey(function, program_module)
        self._signature: inspect.Signature | None = None
        self._returns: Any = Any
        # A built-in function may have no signature, and a type may be imported only for checkers.
        with suppress(ValueError, NameError):
            self._signature = inspect.signature(function)
            self._returns = resolved(self._signature.return_annotation, function)
        self._decode = _decoder_of(self._returns)
        owner = getattr(function, "__self__", None)
        self._owner = {"self": owner} if isinstance(owner, str | bytes | PurePath) else {}

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], row_values: bytes) -> bytes:
        """By name, so that it is all one whether they are given by position."""
        named: dict[str, Any] = {"*args": args} | kwargs
        if self._signature:
            try:
                named = self._signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"the step `{self.name}` cannot be called so: {error}") from None
        try:
            text = canonical_json(canonical(self._owner | named, self._refuse))
        except RecursionError:
            raise InvalidInput(f"an argument of the step `{self.name}` holds itself") from None
        return canonical_json({DIGEST: self._key.digest(row_values, text)})

    def encode(self, value: object) -> bytes:
        """Raises `InvalidInput` unless `decode` gives the same again."""
        try:
            text = json_of_value(value)
            back = self._decode(text)
            if canonical(back, _itself) == canonical(value, _itself):
                return text
            problem = f"it would come back as {excerpt(repr(back))}"
        except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            problem = excerpt(str(error), 300)
        raise InvalidInput(
            f"the step `{self.name}` returned {excerpt(repr(value))}, which cannot be recorded: "
            f"{problem}. Return plain JSON, or give the function a return annotation that fits, "
            "such as `-> tuple[int, bytes]` or a dataclass"
        )

    def decode(self, text: bytes) -> Any:
        try:
            return self._decode(text)
        except (ValueError, msgspec.MsgspecError) as error:
            raise InvalidInput(
                f"the recorded value of the step `{self.name}` does not fit its return annotation: "
                f"{excerpt(str(error), 300)}. Rename the function, so that it runs again"
            ) from None

    def _refuse(self, value: object) -> object:
        advice = "give it plain data, and let it take such an object from a global or a closure"
        if isinstance(value, Result):
            advice = "give it the reply's `content` or `parsed`"
        raise InvalidInput(
            f"the step `{self.name}` is recorded under its arguments, and a value of the type "
            f"{type(value).__name__} has no JSON that is the same in every run; {advice}"
        )


def _itself(value: object) -> object:
    return value


def _to_json(value: Any) -> object:
    if hasattr(type(value), "model_fields"):
        return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True))
    if isinstance(value, PurePath):
        return str(value)
    if type(value).__module__ == "numpy" and type(plain := value.tolist()) is not type(value):
        return plain
    raise TypeError(f"the type {type(value).__name__} has no JSON")


def _from_json(kind: Any, value: Any) -> object:
    if hasattr(kind, "model_fields"):
        return kind.model_validate_json(msgspec.json.encode(value))
    return kind(value) if isinstance(kind, type) and issubclass(kind, PurePath) else value


json_of_value = msgspec.json.Encoder(enc_hook=_to_json).encode


def _decoder_of(kind: Any) -> Callable[[bytes], Any]:
    with suppress(TypeError, NameError):
        return msgspec.json.Decoder(kind, dec_hook=_from_json).decode
    with suppress(InvalidInput):  # msgspec reads no union of several classes
        parse = AnswerType(kind).parse
        return lambda text: parse(text.decode())
    return msgspec.json.decode
