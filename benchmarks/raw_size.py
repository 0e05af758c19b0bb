"""What the token ids and raw text that `reparse` needs add to stored results.

python -m benchmarks.raw_size

The answers are pieces of Python's own reference manual, in SmolLM2's tokens.
"""

from pydoc_data.topics import topics

from msgspec.structs import replace

from batchmill.config import ModelConfig
from batchmill.protocol import Row, StoredResult, parse_request, record_for
from batchmill.store import MAX_SEATS
from batchmill.store.packed import pack
from batchmill_workers.engines import EngineInfo
from batchmill_workers.model import Tokenizer, load_model
from batchmill_workers.prompt import plan_for
from batchmill_workers.respond.completion import completion_of, opened_for
from batchmill_workers.respond.generation import Generation
from benchmarks.rounds import print_table
from benchmarks.workloads import request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    model = load_model(ModelConfig(MODEL))
    tokenizer, asked = Tokenizer(model), parse_request(request("Explain.", 500))
    plan = plan_for(model, tokenizer, EngineInfo(1, 8192, 1 << 16, ""), asked, None)
    ids, results = tokenizer.encode(" ".join(topics.values())), {}
    for length in (5, 50, 500):
        whole: list[StoredResult] = []
        bare: list[StoredResult] = []
        for n in range(MAX_SEATS):
            written = {0: Generation(ids[n * length : (n + 1) * length], "stop")}
            done = completion_of(model, tokenizer, plan, written, opened_for(asked, "fp"))
            whole.append(record := record_for(Row(n, n + 1, f"row-{n}", b""), done, 1))
            bare.append(replace(record, completion=replace(done, raw=())))
        sizes = [len(pack(records)) / MAX_SEATS for records in (whole, bare)]
        results[f"{length} tokens"] = [
            {"bytes a result": sizes[0], "of those, raw": sizes[0] - sizes[1]}
        ]
    print_table("One sealed parcel", results)


if __name__ == "__main__":
    main()
