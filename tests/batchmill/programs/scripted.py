"""A batch whose model is a function, for what a program does between its calls."""

import asyncio
import json
from collections import Counter
from secrets import token_hex

from msgspec.structs import replace

from batchmill.programs import ProgramRow, run_program
from batchmill.protocol import Completion, Row, RowError, RowFailed, Usage, result_of


def says(content, *flags, calls=(), mismatch=None):
    """A choice. Each call is a name and its arguments."""
    tool_calls = [
        {"id": f"call_{token_hex(12)}", "function": {"name": name, "arguments": json.dumps(given)}}
        for name, given in calls
    ]
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls}
    return {"message": message, "finish_reason": "stop", "flags": flags, "mismatch": mismatch}


def calls(*wanted):
    return says(None, calls=wanted)


class ScriptedBatch:
    """Each call gets the next of `replies`, and the last from then on."""

    def __init__(self, *replies, cache=None, room=100):
        self.replies = list(replies or ["hello"])
        self.cache = cache
        self.stopped = None
        self.requests, self.keys, self.ends = [], [], []
        self.recorded = {}
        self.limit = room
        self.freed = asyncio.Event()

    async def room(self):
        while len(self.keys) - len(self.ends) >= self.limit and not self.stopped:
            self.freed.clear()
            await self.freed.wait()
        return max(1, self.limit - len(self.keys) + len(self.ends))

    def conversation(self, key, *, line=0, file=""):
        self.keys.append(key)
        return ScriptedRow(self, key, line)

    async def outcomes(self, program, rows=({},), page=100):
        given = [
            row if isinstance(row, ProgramRow) else ProgramRow(row, line)
            for line, row in enumerate(rows, start=1)
        ]
        found = [o async for some in run_program(self, program, pages(given, page)) for o in some]
        return sorted(found, key=lambda outcome: outcome.index)

    async def returned(self, function):
        """What `function(llm)` gives inside a row. Its exception is raised again."""
        seen = []

        async def program(row, llm):
            seen.extend(await asyncio.gather(function(llm), return_exceptions=True))

        await self.outcomes(program)
        if isinstance(seen[0], BaseException):
            raise seen[0]
        return seen[0]


class ScriptedRow:
    def __init__(self, batch, key, line):
        self.batch, self.key, self.line = batch, key, line
        self.seen = Counter()

    async def call(self, request, *, schema=None):
        self.batch.requests.append(request)
        replies = self.batch.replies
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        await asyncio.sleep(0)
        record = Row(0, self.line, "row", b"{}").result("id", 1)
        if isinstance(reply, RowError):
            raise RowFailed(result_of(replace(record, error=reply)))
        choices = [
            (says(each) if isinstance(each, str) else each) | {"index": at}
            for at, each in enumerate(reply if isinstance(reply, list) else [reply])
        ]
        flags = tuple({flag for choice in choices for flag in choice["flags"]})
        body = json.dumps({"choices": choices}).encode()
        completion = Completion(body=body, usage=Usage(3, 0, 2), flags=flags, raw=[])
        return result_of(replace(record, completion=completion), schema)

    async def step(self, name, arguments, compute):
        self.seen[name, arguments] += 1
        key = self.key, name, arguments, self.seen[name, arguments]
        if not self.batch.cache:
            return await compute()
        if key not in self.batch.recorded:
            self.batch.recorded[key] = await compute()
        return self.batch.recorded[key]

    def end(self, *, failed=False):
        self.batch.ends.append(failed)
        self.batch.freed.set()


async def pages(rows, size):
    for start in range(0, len(rows), size):
        yield rows[start : start + size]
