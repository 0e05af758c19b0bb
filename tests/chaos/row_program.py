"""The program that `programs.py` kills: python -m tests.chaos.row_program FOLDER ROWS CACHE

Its step draws a number that no second run of it would give, and its later calls depend on that.
"""

import json
import os
import secrets
import sys
from pathlib import Path

import pyarrow

import batchmill


def main(folder, rows, cache):
    log = os.open(folder / f"{cache}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def draw(number: int) -> str:
        os.write(log, b"ran %d\n" % number)
        return secrets.token_hex(4)

    async def program(row, llm):
        number = row["number"]
        first = await llm.chat(f"first {number}")
        drawn = await llm.step(draw, number)
        os.write(log, b"recorded %d\n" % number)
        second = await llm.chat([*first.history, {"role": "user", "content": f"drew {drawn}"}])
        third = await llm.chat(f"after {first.content}", temperature=0)
        if number % 7 == 6:
            raise ValueError("a seventh row")
        line = {"said": third.content, "fits": second.content == f"drew {drawn}", "drawn": drawn}
        return [line] * (number % 3)

    with batchmill.Client() as client:
        table = client.map(pyarrow.table({"number": range(rows)}), program, cache=cache)
    kept = table.select(["number", "said", "fits", "error", "drawn"])
    (folder / f"{cache}.json").write_text(json.dumps(kept.to_pydict()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
