"""Programs through the real client, queue and replica. The engine reads a script."""

import asyncio
import re

import pyarrow
import pytest

from tests.support.models import CALL, Actor


@pytest.fixture
def engine(rig, built, monkeypatch):
    def lines(prompt):
        told = re.findall(r"<\|turn\|>tool\n(.*?)<\|done\|>", prompt)
        return f"At {told[0]}." if told else f"{CALL}\n{CALL}"

    actor = Actor(built("thinker"), monkeypatch)
    actor.lines = lines
    rig.add_replica()
    return actor


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_second_run_of_an_agent_computes_no_call_and_no_tool(engine, client, temperature):
    ran = []

    async def program(row, llm):
        def tides(harbour: str):
            ran.append(harbour)
            return row["hour"]

        reply = await llm.chat("When?", tools=[tides], temperature=temperature)
        return {"answer": reply.content, "history": str(reply.history)}

    hours = pyarrow.table({"hour": [6, 7, 7]})
    first = client.map(hours, program, cache="tides").select(["answer", "history"])
    computed = len(engine.samplings), len(ran)
    again = client.map(hours, program, cache="tides").select(["answer", "history"])
    assert first["answer"].to_pylist() == ["At 6.", "At 7.", "At 7."]
    assert (again, len(engine.samplings), len(ran)) == (first, *computed)
    assert len(ran) == 6


def test_the_siblings_of_a_failed_call_end_with_their_row(served):
    async def program(row, llm):
        await asyncio.gather(llm.chat("hold never"), llm.chat("hi", temperature=row["heat"]))

    (row,) = served.map(pyarrow.table({"heat": [9]}), program).to_pylist()
    assert (row["error_code"], row["calls"]) == ("invalid_request", 1)
