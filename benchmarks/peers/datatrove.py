"""datatrove's inference runner, with a rollout of several turns, at its default concurrency.

It runs in an environment of its own, which has what `datatrove.txt` asks for and no Batchmill.
It reads a script on standard input, and prints what `benchmarks.conversations` calls a transcript.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# It has no telemetry of its own, but it imports the hub's library.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "*"}


async def rollout(document: Any, generate: Any) -> list[tuple[int, int]]:
    messages, usages = [], []
    for text in document.metadata["turns"]:
        messages.append({"role": "user", "content": text})
        reply = await generate({"messages": list(messages)})
        messages.append({"role": "assistant", "content": reply.text})
        usages.append((reply.usage["prompt_tokens"], reply.usage["completion_tokens"]))
    return usages


def main(url: str, model: str) -> None:
    os.environ.update(OFFLINE)
    from datatrove.data import Document  # type: ignore[import-not-found]
    from datatrove.pipeline.inference import run_inference  # type: ignore[import-not-found]
    from datatrove.pipeline.writers import JsonlWriter  # type: ignore[import-not-found]

    turns, fields = json.load(sys.stdin)
    documents = [Document(its[0], str(n), metadata={"turns": its}) for n, its in enumerate(turns)]
    config = run_inference.InferenceConfig(
        "endpoint", model, endpoint_url=url.removesuffix("/v1"), default_generation_params=fields
    )
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        writer = JsonlWriter(folder, "out.jsonl", compression=None)
        runner = run_inference.InferenceRunner(rollout, config, writer)
        began = time.time()
        runner.run(documents)
        ended = time.time()
        lines = Path(folder, "out.jsonl").read_text().splitlines()
    usages = [json.loads(line)["metadata"]["rollout_results"][0] for line in lines]
    print(json.dumps({"began": began, "ended": ended, "usages": usages}))


if __name__ == "__main__":
    main(*sys.argv[1:])
