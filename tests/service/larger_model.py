"""Programs on a model that can follow them. It is too slow for CI: `make check-programs`."""

import pyarrow
import pytest

import batchmill
from tests.support.queue import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1800)]

ENGINE = {"enforce_eager": True, "max_model_len": 2048, "kv_cache_memory_bytes": 1 << 30}
HIGH_TIDE = {"Dover": "06:12", "Calais": "07:40", "Oban": "11:53"}


@pytest.fixture(scope="module")
def mapped():
    def run(program, **columns):
        table = client.map(pyarrow.table(columns), program, overrides={"temperature": 0})
        rows = table.to_pylist()
        print(*rows, sep="\n")
        assert [row["error"] for row in rows] == [None] * len(rows)
        return rows

    with batchmill.local(config=ROOT / "config/smollm2-tools.yaml", engine_args=ENGINE) as client:
        yield run


def high_tide(harbour: str) -> str:
    """Gets the time of the next high tide at a harbour.

    Args:
        harbour: The name of the harbour.
    """
    return f"The next high tide at {harbour} is at {HIGH_TIDE[harbour]}."


def test_the_model_calls_a_tool_and_answers_with_what_it_was_told(mapped):
    async def program(row, llm):
        asked = f"When is the next high tide at {row['harbour']}?"
        reply = await llm.chat(asked, tools=[high_tide], max_turns=3, max_tokens=64)
        return {"answer": reply.content, "roles": [message["role"] for message in reply.history]}

    for row in mapped(program, harbour=list(HIGH_TIDE)):
        assert row["roles"] == ["user", "assistant", "tool", "assistant"]
        assert HIGH_TIDE[row["harbour"]].lstrip("0") in row["answer"]


def test_the_model_repairs_an_answer_once_it_is_shown_the_error(mapped):
    def check(reply):
        if "kilometers" not in reply.content:
            raise ValueError("give the distance in kilometers")

    async def program(row, llm):
        asked = f"How many miles is it from London to {row['town']}? Answer in one sentence."
        reply = await llm.chat(asked, check=check, repairs=2, max_tokens=48)
        return {"answers": [message["content"] for message in reply.history[1::2]]}

    assert any(len(row["answers"]) > 1 for row in mapped(program, town=list(HIGH_TIDE)))
