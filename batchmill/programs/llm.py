"""The `llm` that a program is given: chats with tools and repairs, embeddings and steps."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, overload

from msgspec.structs import replace

from batchmill.inputs import Schema, type_in, with_schema
from batchmill.programs.history import from_user, history_of, with_reply
from batchmill.programs.row_work import RowWork
from batchmill.programs.signatures import Memo, type_key, unwrapped
from batchmill.programs.steps import StepFunction
from batchmill.programs.threads import UserThreads
from batchmill.programs.tools import FunctionTool
from batchmill.protocol import (
    EMBEDDINGS_URL,
    AnswerType,
    InvalidInput,
    Result,
    RowError,
    RowFailed,
    excerpt,
    place,
    reason_in,
)

MAX_TURNS = 10
MAX_TURNS_FLAG = "max_turns"
REPAIR = "That answer was rejected: {}\nCorrect it, and give the whole answer again."
UNREADABLE_CALL = "Your tool call could not be read. Write it again, in the format you were given."


class Shared:
    """What the rows of one run have in common. A schema's file is read again by the next run."""

    def __init__(self, program: object) -> None:
        self._module = getattr(unwrapped(program)[0], "__module__", None)
        self.threads = UserThreads()
        self._schemas, self._tools, self._types, self._steps = Memo(), Memo(), Memo(), Memo()

    def schema(self, schema: Schema | None) -> tuple[Mapping[str, Any] | None, AnswerType | None]:
        """The JSON schema, and the type that judges the answer if it is one."""
        if schema is None or isinstance(schema, Mapping):
            return schema, None

        def read() -> tuple[Mapping[str, Any], AnswerType | None]:
            judge = type_in(schema)
            return with_schema(None, judge.schema if judge else schema), judge

        return self._schemas.get(type_key(schema), read)

    def tools(self, functions: Iterable[object]) -> dict[str, FunctionTool]:
        found: dict[str, FunctionTool] = {}
        for function in functions:
            make = partial(FunctionTool, function, self._types, self._module)
            tool = self._tools.get(function, make)
            if found.setdefault(tool.name, tool) is not tool:
                raise InvalidInput(f"two tools have the name `{tool.name}`")
        return found

    def step(self, function: object) -> StepFunction:
        return self._steps.get(function, partial(StepFunction, function, self._module))


class LLM:
    """One row's way to the models. Its calls may run at once, as under `asyncio.gather`."""

    def __init__(self, work: RowWork, shared: Shared) -> None:
        self._work = work
        self._shared = shared

    async def chat(
        self,
        messages: str | Iterable[Mapping[str, Any]],
        *,
        system: str | None = None,
        model: str | None = None,
        schema: Schema | None = None,
        choices: Sequence[str] | None = None,
        tools: Sequence[Callable[..., Any]] | Sequence[Mapping[str, Any]] | None = None,
        max_turns: int = MAX_TURNS,
        check: Callable[[Result], object] | None = None,
        repairs: int = 0,
        **fields: Any,
    ) -> Result:
        """The model's last reply to a text or to messages, with all of them in its `history`.

        Calls of `tools` are run and answered. The reply numbered `max_turns` is the last: if it
        still calls, it has the flag `max_turns`. An answer that does not fit the `schema`, or for
        which `check` raises or returns False, is shown its error and asked for again, `repairs`
        times, and then the error is raised. `fields` are those of a request.
        """
        _check_limits(max_turns, repairs, check)
        history = history_of(messages, system)
        wanted, judge = self._shared.schema(schema)
        if has_form := wanted is not None or choices is not None:
            fields = with_schema(fields, wanted, choices)
        if model is not None:
            fields["model"] = model
        functions = self._offer(tools, fields) if tools else {}
        turns = 0
        while True:
            reply = await self._work.call({"messages": history, **fields}, judge)
            history = with_reply(history, reply, fields.pop("continue_final_message", False))
            reply = replace(reply, history=history)
            if functions:
                _check_one_choice(len(reply.choices))
            if functions and _is_calling(reply, fields):
                if (turns := turns + 1) >= max_turns:
                    return self._out_of_turns(reply, max_turns, has_form or check is not None)
                history = history + await self._answers(reply, functions)
                if reply.tool_calls:  # a call that is forced at every turn could never end
                    fields["tool_choice"] = "auto"
                continue
            try:
                if has_form and (mismatch := _mismatch_in(reply)):
                    raise _MisfitError(mismatch)
                if check and await self._shared.threads.call(check, reply) is False:
                    raise ValueError("the answer did not pass the check")
                return reply
            except RowFailed:  # of a call that the check has made
                raise
            except Exception as error:
                if (repairs := repairs - 1) >= 0:
                    history = [*history, from_user(REPAIR.format(reason_in(error)))]
                elif isinstance(error, _MisfitError):
                    raise _misfit(reply, str(error)) from None
                else:
                    raise

    @overload
    async def embed(self, text: str, *, model: str | None = None, **fields: Any) -> list[float]: ...

    @overload
    async def embed(
        self, text: list[str], *, model: str | None = None, **fields: Any
    ) -> list[list[float]]: ...

    async def embed(self, text: str | list[str], *, model: str | None = None, **fields: Any) -> Any:
        """The vector of a text, or for a list of texts a list of vectors."""
        if isinstance(text, list) and not text:
            return []
        body = {"input": text, **fields} | ({} if model is None else {"model": model})
        result = await self._work.call({"url": EMBEDDINGS_URL, "body": body})
        return result.embedding if isinstance(text, str) else result.embeddings

    async def step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, unless the cache has its value for this row, name and arguments.

        The value is kept as JSON, and read back as the function's return annotation says.
        """
        function, first, named = unwrapped(function)
        args, kwargs = first + args, named | kwargs
        step = self._shared.step(function)

        async def compute() -> bytes:
            return step.encode(await self._shared.threads.call(function, *args, **kwargs))

        arguments = step.arguments(args, kwargs, self._work.values_digest)
        return step.decode(await self._work.step(step.name, arguments, compute))

    def _offer(self, tools: Sequence[Any], fields: dict[str, Any]) -> dict[str, FunctionTool]:
        """Put the tools into the request. Those given as JSON are the caller's to run."""
        if not isinstance(tools, list | tuple):
            raise InvalidInput("`tools` is a list of functions, as in `tools=[search]`")
        if all(isinstance(tool, Mapping) for tool in tools):
            fields["tools"] = tools
            return {}
        _check_one_choice(fields.get("n") or 1)
        functions = self._shared.tools(tools)
        fields["tools"] = [tool.definition for tool in functions.values()]
        return functions

    async def _answers(self, reply: Result, tools: dict[str, FunctionTool]) -> list[dict[str, Any]]:
        async def answer(call: dict[str, Any]) -> dict[str, Any]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if name in tools:
                said = await tools[name].answer(arguments, self._work, self._shared.threads)
            else:
                said = f"Error: there is no tool `{excerpt(name)}`, only {', '.join(tools)}"
            return {"role": "tool", "tool_call_id": call["id"], "content": said}

        calls = reply.tool_calls
        if len(calls) > 1:
            return await asyncio.gather(*map(answer, calls))
        return [await answer(calls[0]) if calls else from_user(UNREADABLE_CALL)]

    def _out_of_turns(self, reply: Result, max_turns: int, needs_answer: bool) -> Result:
        self._work.flags.add(MAX_TURNS_FLAG)
        reply = replace(reply, flags=(*reply.flags, MAX_TURNS_FLAG))
        if needs_answer:
            cause = f"the model gave no answer in {max_turns} turns, and still calls tools"
            raise _failed(reply, "max_turns", f"{cause}; raise `max_turns`")
        return reply


class _MisfitError(ValueError):
    """An answer does not fit its schema or choices."""


def _check_limits(max_turns: object, repairs: object, check: object) -> None:
    if not isinstance(max_turns, int) or max_turns < 1:
        raise InvalidInput(f"`max_turns` is a whole number from 1, and not {max_turns!r}")
    if not isinstance(repairs, int) or repairs < 0:
        raise InvalidInput(f"`repairs` is a whole number from 0, and not {repairs!r}")
    if check is not None and not callable(check):
        raise InvalidInput("`check` is a function that takes the reply, and raises if it is wrong")


def _check_one_choice(n: object) -> None:
    if n != 1:
        raise InvalidInput(
            "`tools` cannot go with an `n` above 1, since each answer would need a conversation "
            "of its own; call `chat` that many times, under `asyncio.gather`"
        )


def _is_calling(reply: Result, fields: dict[str, Any]) -> bool:
    tried = "invalid_tool_call" in reply.flags and "truncated" not in reply.flags
    return bool(reply.tool_calls) or (tried and fields.get("tool_choice") != "none")


def _mismatch_in(reply: Result) -> str | None:
    """Why the first choice does not fit, unless another does."""
    if any(choice.is_whole or choice.tool_calls for choice in reply.choices):
        return None
    is_cut = "truncated" in reply.flags
    return reply.mismatch or ("the answer was cut short" if is_cut else "the answer is empty")


def _misfit(reply: Result, reason: str) -> RowFailed:
    advice = "raise `max_tokens`" if "truncated" in reply.flags else "allow more `repairs`"
    return _failed(reply, "schema_mismatch", f"the answer does not fit: {reason}; {advice}")


def _failed(reply: Result, code: str, cause: str) -> RowFailed:
    message = f"{place(reply.file or '', reply.line)}: {cause}"
    return RowFailed(replace(reply, error=RowError(code, message, status_code=422)))
