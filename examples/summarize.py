"""Summarizes each document, however long: first its chunks, and then their summaries.

batchmill run notes/ --documents --program summarize.py --model MODEL -o summaries.parquet
"""

import asyncio
import textwrap

import batchmill

CHUNK_CHARACTERS = 3000
SUMMARIES_AT_ONCE = 8


async def summarize(row, llm: batchmill.LLM):
    async def summary_of(text, task):
        reply = await llm.chat(text, system=f"{task} Use three sentences.", max_tokens=200)
        return reply.content or ""

    chunks = textwrap.wrap(row["text"], CHUNK_CHARACTERS, replace_whitespace=False)
    if not chunks:
        return {"summary": "", "chunks": 0}
    task = "Summarize this part of a document."
    summaries = await asyncio.gather(*(summary_of(chunk, task) for chunk in chunks))

    task = "These are summaries of a document's parts, in order. Summarize them as a whole."
    while len(summaries) > 1:
        starts = range(0, len(summaries), SUMMARIES_AT_ONCE)
        groups = ["\n\n".join(summaries[start : start + SUMMARIES_AT_ONCE]) for start in starts]
        summaries = await asyncio.gather(*(summary_of(group, task) for group in groups))
    return {"summary": summaries[0], "chunks": len(chunks)}
