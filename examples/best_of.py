"""Generates, judges and keeps the best, as an SFT and a DPO file: best_of.py MODEL FOLDER

It uses the service at BATCHMILL_URL, or the one on this machine. Run it again after a crash, or
with another prompt for the judge, and the answers come from the cache.
"""

import asyncio
import json
import sys
from pathlib import Path

import pandas
from pydantic import BaseModel, Field

import batchmill

QUESTIONS = ["Why does bread rise?", "What does a millstone do?", "Why do tides turn?"]
CANDIDATES = 4


class Grade(BaseModel):
    score: int = Field(ge=1, le=5, description="1 is wrong or useless, and 5 is right and clear")


async def best_of(row, llm: batchmill.LLM):
    async def candidate():
        reply = await llm.chat(row["question"], temperature=1, max_tokens=512)
        if reply.flags:  # it was cut short or loops, so it is nothing to train on
            return None
        asked = f"Grade this answer.\n\nQuestion: {row['question']}\n\nAnswer: {reply.content}"
        grade = await llm.chat(asked, schema=Grade, repairs=1)
        return grade.parsed.score, reply.content

    graded = sorted(filter(None, await asyncio.gather(*(candidate() for _ in range(CANDIDATES)))))
    if not graded:
        return None
    (lowest, worst), (highest, best) = graded[0], graded[-1]
    return {"chosen": best, "score": highest, "rejected": worst if lowest < highest else None}


def turn(role, content):
    return [{"role": role, "content": content}]


model, folder = sys.argv[1], Path(sys.argv[2])
with batchmill.Client() as client:
    frame = pandas.DataFrame({"question": QUESTIONS})
    table = client.map(frame, best_of, model=model, cache="best-of")

folder.mkdir(parents=True, exist_ok=True)
with (folder / "sft.jsonl").open("w") as sft, (folder / "dpo.jsonl").open("w") as dpo:
    for row in table.itertuples():
        if pandas.notna(row.error):
            print(row.error, file=sys.stderr)
            continue
        prompt, chosen = turn("user", row.question), turn("assistant", row.chosen)
        print(json.dumps({"messages": prompt + chosen}), file=sft)
        if pandas.notna(row.rejected):
            rejected = turn("assistant", row.rejected)
            print(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}), file=dpo)
