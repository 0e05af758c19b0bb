"""A plain client of vLLM's `AsyncLLM`, which keeps a number of conversations open.

For each line of its standard input, which has that number and a script, it prints what
`benchmarks.conversations` calls a transcript. vLLM's own output goes to standard error.
"""

import asyncio
import json
import os
import sys
import time
import uuid
from typing import Any


async def converse(llm: Any, turns: list[str], fields: dict[str, Any]) -> list[tuple[int, int]]:
    from vllm import SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind

    messages, usages = [], []
    for text in turns:
        messages.append({"role": "user", "content": text})
        prompt = llm.renderer.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        parameters = SamplingParams(**fields, output_kind=RequestOutputKind.FINAL_ONLY)
        async for result in llm.generate(tokens_input(prompt), parameters, uuid.uuid4().hex):
            answer = result.outputs[0]
        messages.append({"role": "assistant", "content": answer.text})
        usages.append((len(prompt), len(answer.token_ids)))
    return usages


async def run(llm: Any, open: int, turns: list[list[str]], fields: dict[str, Any]) -> str:
    seats = asyncio.Semaphore(open)

    async def seated(its: list[str]) -> list[tuple[int, int]]:
        async with seats:
            return await converse(llm, its, fields)

    began = time.time()
    usages = await asyncio.gather(*map(seated, turns))
    return json.dumps({"began": began, "ended": time.time(), "usages": usages})


async def main(model: str, engine: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    arguments = AsyncEngineArgs(model, disable_log_stats=True, **json.loads(engine))
    llm = AsyncLLM.from_engine_args(arguments)
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(await run(llm, *json.loads(line)), file=replies)
    llm.shutdown()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
