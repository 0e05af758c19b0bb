import asyncio
import enum
import sys
import threading
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Annotated, Literal

import msgspec
import pytest
from pydantic import BaseModel, Field

from batchmill import InvalidInput
from batchmill.programs import ProgramRow
from batchmill.programs.signatures import REMEMBERED, Memo, read_docstring
from batchmill.programs.tools import FunctionTool
from tests.batchmill.programs.scripted import ScriptedBatch, calls


class Grain(enum.Enum):
    OATS = "oats"
    BRAN = "bran"


class Sack(BaseModel):
    grain: Grain


class Cart(msgspec.Struct):
    wheels: int


def described(function):
    return FunctionTool(function, Memo()).definition["function"]


async def answers(tools, *wanted, batch=None):
    batch = batch or ScriptedBatch()
    batch.replies = [calls(*wanted), "done"]
    reply = await batch.returned(lambda llm: llm.chat("hi", tools=tools))
    return [message["content"] for message in reply.history if message["role"] == "tool"]


DOCSTRINGS = {
    "google": "Find.\n\nArgs:\n    text (dict(a: b)): What to\n        find: words.\n"
    "    top: How many.\n\nReturns:\n    hits: Some.",
    "numpy": "Find.\n\nParameters\n----------\ntext : str\n    What to\n    find: words.\n"
    "top\n    How many.\n\nReturns\n-------\nhits\n    Some.",
    "sphinx": "Find.\n\n:param str text: What to\n    find: words.\n:param top: How many.\n"
    ":type top: int\n:returns: Some.",
}


@pytest.mark.parametrize("style", DOCSTRINGS)
def test_a_docstring_describes_the_parameters_in_any_usual_style(style):
    description, notes = read_docstring(DOCSTRINGS[style])
    assert notes == {"text": "What to find: words.", "top": "How many."}
    assert description.startswith("Find.") and description.endswith("Some.")
    assert "How many" not in description


def test_a_signature_gives_the_schema():
    def order(
        day: Annotated[date, "When."],
        sacks: "list[Sack]",
        speed: Annotated[Literal["slow", "fast"], Field(description="How.")] = "slow",
        note=None,
        *rest,
        **more,
    ):
        """Order grain.

        Args:
            note: For the miller.
        """

    found = described(order)
    schema = found.pop("parameters")
    assert found == {"name": "order", "description": "Order grain."}
    assert (schema["required"], list(schema["$defs"])) == (["day", "sacks"], ["Grain", "Sack"])
    assert schema["properties"] == {
        "day": {"type": "string", "format": "date", "description": "When."},
        "sacks": {"type": "array", "items": {"$ref": "#/$defs/Sack"}},
        "speed": {"type": "string", "enum": ["slow", "fast"], "description": "How."}
        | {"default": "slow"},
        "note": {"description": "For the miller."},
    }


async def test_what_a_partial_binds_is_hidden_from_the_model():
    def search(index: threading.Event, text: str, *, key: "Unknown"):  # noqa: F821
        return f"{index} {text} {key}"

    tool = partial(search, "books", key="secret")
    assert list(described(tool)["parameters"]["properties"]) == ["text"]
    given = [("search", {"text": "a"}), ("search", {"text": "a", "key": "mine"})]
    assert await answers([tool], *given) == [
        "books a secret",
        "Error: wrong arguments for search: it has no parameter `key`",
    ]


async def test_methods_and_callable_objects_are_tools():
    @dataclass
    class Mill:
        name: str

        def grind(self, sacks: int):
            return f"{self.name} grinds {sacks}"

        async def __call__(self):
            return self.name

    mill = Mill("Old")
    found = await answers([mill.grind, mill], ("grind", {"sacks": 2}), ("Mill", {}))
    assert found == ["Old grinds 2", "Old"]


async def test_what_cannot_be_a_tool_is_refused_with_advice():
    def waits(event: threading.Event): ...

    def unknown(what: "Missing"): ...  # noqa: F821

    for tools, reason in [
        ([lambda: 1], "not a lambda"),
        ([described, {"type": "function"}], "not a value of the type dict"),
        ([waits], "`event` in the tool `waits`.*functools.partial"),
        ([unknown], "'Missing' is not defined"),
        ([described, partial(described)], "two tools have the name `described`"),
    ]:
        with pytest.raises(InvalidInput, match=reason):
            await answers(tools)


async def test_arguments_are_converted_and_values_are_written_as_json():
    def load(count: int, /, day: date, sack: Sack, cart: Cart, speed: int = 3):
        return [count + 1, day.year, sack.grain.name, cart.wheels, speed, sack, "é"]

    given = {"count": "2", "day": "2020-01-02", "sack": {"grain": "oats"}, "cart": {"wheels": 4}}
    found = await answers([load], ("load", given | {"speed": None}))
    assert found == ['[3,2020,"OATS",4,3,{"grain":"oats"},"é"]']


async def test_whatever_goes_wrong_in_a_call_is_its_answer():
    def divide(by: int):
        return sys.exit(2) if by < 0 else 1 / by if by < 9 else next(iter(()))

    wanted = [{"by": 0}, {"by": "many"}, {}, {"by": -1}, {"by": 9}]
    found = await answers([divide], *(("divide", each) for each in wanted), ("add", {}))
    assert found[1].startswith("Error: wrong arguments for divide: `by`: Input should be a valid")
    assert found[:1] + found[2:] == [
        "Error: ZeroDivisionError: division by zero",
        "Error: wrong arguments for divide: `by` is missing",
        "Error: RuntimeError: the function called exit(2)",
        "Error: RuntimeError: coroutine raised StopIteration",
        "Error: there is no tool `add`, only divide",
    ]


async def test_a_value_with_no_json_is_the_programs_error_and_not_the_models():
    def opaque():
        return object()

    with pytest.raises(InvalidInput, match="the tool `opaque` must return a text"):
        await answers([opaque], ("opaque", {}))


async def test_the_calls_of_one_turn_run_at_once_and_are_answered_in_order():
    all_here, second_done = threading.Barrier(3), asyncio.Event()

    def blocks(n: int):
        all_here.wait(60)
        return n

    async def waits(n: int):
        await second_done.wait() if n == 1 else second_done.set()
        return n

    wanted = [("waits" if n < 3 else "blocks", {"n": n}) for n in range(1, 6)]
    assert await answers([blocks, waits], *wanted) == list("12345")


async def test_a_value_is_recorded_by_name_and_arguments_and_an_exception_is_not():
    batch, ran = ScriptedBatch(cache="c"), []

    def look(a: int, b: int):
        ran.append(a)
        return f"{b / a}"

    await answers([look], ("look", {"a": 1, "b": 2}), ("look", {"a": 0, "b": 2}), batch=batch)
    found = await answers(
        [look], ("look", {"a": 0, "b": 2}), ("look", {"b": 2, "a": 1}), batch=batch
    )
    assert (found[1], sorted(ran)) == ("2.0", [0, 0, 1])


async def test_a_tool_is_recorded_under_the_fixed_values_that_a_partial_binds_but_shows_none():
    def search(log, text: str, *, shelf):
        log.append(text)
        return shelf

    batch, log = ScriptedBatch(cache="c"), []
    for shelf in ("secret", "other", "secret"):
        tools = [partial(search, log, shelf=shelf)]
        assert await answers(tools, ("search", {"text": "a"}), batch=batch) == [shelf]
    assert len(log) == 2 and not any(b"secret" in key[2] for key in batch.recorded)


async def test_a_tool_that_holds_its_row_runs_again_when_an_id_has_other_values():
    async def program(row, llm):
        def read():
            return row["text"]

        return {"told": (await llm.chat("hi", tools=[read])).history[2]["content"]}

    batch = ScriptedBatch(cache="c")
    for text in ("old", "new"):
        batch.replies = [calls(("read", {})), "done"]
        (outcome,) = await batch.outcomes(program, [ProgramRow({"text": text}, 1, id="7")])
        assert outcome.lines == [{"told": text}]


@pytest.mark.parametrize(("by", "flags"), [(1, ()), ("many", ()), (0, ("tool_error",))])
async def test_a_row_is_flagged_if_a_tool_has_raised(by, flags):
    def divide(by: int):
        return 1 / by

    async def program(row, llm):
        await llm.chat("hi", tools=[divide])

    (outcome,) = await ScriptedBatch(calls(("divide", {"by": by})), "done").outcomes(program)
    assert (outcome.error, outcome.flags) == (None, flags)


def test_a_memo_keeps_what_is_in_use_and_stays_small():
    memo, made = Memo(), []
    for number in range(3 * REMEMBERED):
        memo.get("used", lambda: made.append("used") or 1)
        memo.get(number, lambda: 1)
    assert (made, memo.get(0, lambda: 2), memo.get([], lambda: 3)) == (["used"], 2, 3)
