"""vLLM's offline `LLM.embed`, given every text at once in the file's order."""

import json
import sys
import time
from pathlib import Path


def main(model: str, engine: str, source: str, output: str) -> None:
    from vllm import LLM

    llm = LLM(model, **json.loads(engine))
    began = time.time()
    texts = [json.loads(line)["body"]["input"] for line in Path(source).read_text().splitlines()]
    results = llm.embed(texts, use_tqdm=False)
    ended = time.time()
    usages = [{"prompt_tokens": len(result.prompt_token_ids)} for result in results]
    Path(output).write_text(json.dumps({"began": began, "ended": ended, "usages": usages}))


if __name__ == "__main__":
    main(*sys.argv[1:])
