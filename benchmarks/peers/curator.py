"""Curator, with its cache on, asking an OpenAI server about each row of a Parquet file.

It runs in an environment of its own, which has what `curator.txt` asks for and no Batchmill.
"""

import json
import os
import sys
import sysconfig
from typing import Any

# They must be set before Curator is imported.
OFFLINE = {
    "TELEMETRY_ENABLED": "false",
    "CURATOR_VIEWER": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    # litellm ships the vocabulary that tiktoken would download.
    "TIKTOKEN_CACHE_DIR": f"{sysconfig.get_path('purelib')}/litellm/litellm_core_utils/tokenizers",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
BACKEND = "openai"  # `litellm` is slower, and `vllm` loads an engine of its own at each run
UNHINDERED = {
    "max_requests_per_minute": 10**9,
    "max_tokens_per_minute": 10**12,
    "max_concurrent_requests": 512,  # it is no faster with 128 or with 2,048
    "invalid_finish_reasons": [],  # or it asks again for each answer that ends at `max_tokens`
}


def main(url: str, model: str, system: str, fields: str, source: str, output: str) -> None:
    os.environ.update(OFFLINE)
    from bespokelabs import curator  # type: ignore[import-not-found]
    from datasets import Dataset  # type: ignore[import-untyped]
    from pyarrow import parquet

    class Labeller(curator.LLM):  # type: ignore[misc]
        def prompt(self, row: dict[str, Any]) -> Any:
            return row["text"]

        def parse(self, row: dict[str, Any], response: str) -> dict[str, Any]:
            return row | {"content": response}

    labeller = Labeller(
        model,
        backend=BACKEND,
        system_prompt=system,
        generation_params=json.loads(fields),
        backend_params={"base_url": url, "api_key": "none", **UNHINDERED},
    )
    # A table in memory is known by its content, and a file by when it was written.
    labeller(Dataset(parquet.read_table(source))).dataset.to_parquet(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
