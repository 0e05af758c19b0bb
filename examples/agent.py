"""An agent with tools, for each row of a frame: agent.py MODEL

It uses the service at BATCHMILL_URL or BATCHMILL_REDIS_URL if one is set, and else runs the model
here. The model needs a tool format, which `batchmill inspect MODEL` shows.
"""

import os
import sys

import pandas

import batchmill

QUESTIONS = [
    "When is high tide at North harbour?",
    "When is high tide where the Heron is moored?",
    "When is high tide at West harbour?",
    "Good morning!",
]
HIGH_TIDE = {"North": "06:12", "South": "07:40"}
MOORINGS = {"Heron": "South", "Otter": "North"}


def high_tide(harbour: str) -> str:
    """The time of the next high tide.

    Args:
        harbour: The harbour's name, such as North.
    """
    if harbour not in HIGH_TIDE:  # the model is told, and can try again
        raise LookupError(f"the harbours are {' and '.join(HIGH_TIDE)}")
    return HIGH_TIDE[harbour]


async def harbour_of(ship: str) -> str:
    """The harbour where a ship is moored."""
    return MOORINGS[ship]


async def answer(row, llm: batchmill.LLM):
    tools = [high_tide, harbour_of]
    reply = await llm.chat(row["question"], tools=tools, max_turns=6, max_tokens=1024)
    told = [message["content"] for message in reply.history if message["role"] == "tool"]
    return {"answer": reply.content, "told": told}


if __name__ == "__main__":
    (model,) = sys.argv[1:]
    has_service = os.environ.get("BATCHMILL_URL") or os.environ.get("BATCHMILL_REDIS_URL")
    with batchmill.Client() if has_service else batchmill.local(model) as client:
        table = client.map(pandas.DataFrame({"question": QUESTIONS}), answer, model=model)
    for row in table.itertuples():
        print(row.question, "->", row.answer if pandas.isna(row.error) else row.error)
