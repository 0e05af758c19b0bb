"""vLLM's offline `LLM.chat`, given every row at once in the file's order."""

import json
import sys
import time
from pathlib import Path


def main(model: str, engine: str, source: str, output: str) -> None:
    from vllm import LLM, SamplingParams, envs

    # As on a GPU, the engine has a process, whatever the environment tells the CPU build.
    envs.VLLM_ENABLE_V1_MULTIPROCESSING = True
    llm = LLM(model, **json.loads(engine))
    began = time.time()
    bodies = [json.loads(line)["body"] for line in Path(source).read_text().splitlines()]
    fields = ("max_tokens", "ignore_eos", "temperature")
    results = llm.chat(
        [body["messages"] for body in bodies],
        [SamplingParams(**{name: body[name] for name in fields}) for body in bodies],
        use_tqdm=False,
    )
    ended = time.time()
    usages = [
        {
            "prompt_tokens": len(result.prompt_token_ids),
            "completion_tokens": len(result.outputs[0].token_ids),
            "prompt_tokens_details": {"cached_tokens": result.num_cached_tokens},
        }
        for result in results
    ]
    texts = (json.dumps({"text": result.outputs[0].text}) + "\n" for result in results)
    Path(f"{output}.answers").write_text("".join(texts))
    Path(output).write_text(json.dumps({"began": began, "ended": ended, "usages": usages}))


if __name__ == "__main__":
    main(*sys.argv[1:])
