"""Measures Batchmill beside its peers, and prints Markdown. docs/performance.md has the method."""

import argparse
import json
import os
import platform
from collections.abc import Callable
from functools import partial

import psutil

from batchmill.config.model import ModelConfig
from batchmill_router.autoscale.limits import gpus_for, vllm_is_cpu_build
from batchmill_workers.profile.source import locate
from benchmarks import (
    bulk,
    cache,
    cache_fill,
    cache_rerun,
    console,
    conversations,
    drafts,
    embeddings,
    endpoint,
    estimates,
    first_token,
    fleet,
    on_simulated,
    on_vllm,
    one_call,
    over_http,
    paced,
)
from benchmarks.rounds import Target, print_targets
from benchmarks.setting import Setting

BENCHMARKS: dict[str, Callable[[Setting], list[Target] | None]] = {
    **{name: partial(paced.compare, workload) for name, workload in paced.WORKLOADS.items()},
    "cache-known": cache.known_rows,
    "cache-memory": cache.memory,
    "cache-fill": cache_fill.compare,
    "cache-rerun": cache_rerun.compare,
    "conversations": conversations.compare,
    "conversations-replicas": conversations.on_replicas,
    "endpoint": endpoint.compare,
    "estimates": estimates.compare,
    "one-call": one_call.compare,
    "tail": on_simulated.tail,
    "fleet": fleet.cost_of_a_row,
    "bulk": bulk.submit_and_export,
    "http": over_http.up_and_back,
    "console": console.compare,
    "first-token": first_token.compare,
    "drafts": drafts.compare,
    "embeddings": embeddings.compare,
    "prefixes": on_vllm.prefixes,
    "unique": on_vllm.unique,
    "start": on_vllm.start,
    "overhead": on_simulated.overhead,
    "flood": on_simulated.flood,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine-args", type=json.loads, default={}, metavar="JSON")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the rows for real vLLM")
    peers = ("run_batch", "llm_chat", "ray_data", "curator", "async_llm", "datatrove", "program")
    parser.add_argument("--without", nargs="+", default=[], choices=peers, help="whom to skip")
    turns = parser.add_argument_group("conversations")
    lengths = conversations.BY_HAND
    turns.add_argument("--histories", nargs="+", type=float, default=[*lengths], choices=lengths)
    turns.add_argument("--open", nargs="+", type=int, default=[], help="for the plain client")
    parser.add_argument(
        "--workloads", nargs="+", default=[], choices=estimates.WORKLOADS, help="to estimate"
    )
    given = parser.parse_args()
    for name in set(given.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {name!r}")

    folder = str(locate(given.model, weights=True))
    setting = Setting(
        folder,
        given.engine_args,
        given.rounds,
        given.scale,
        given.without,
        given.histories,
        given.open,
        given.workloads,
    )
    # `batchmill run` would start a replica on every GPU, and each peer runs one engine.
    width = gpus_for(given.model, ModelConfig(folder, given.engine_args))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(width)))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:width])
    device = "the CPU" if vllm_is_cpu_build() else "a GPU"
    print(f"{given.model} on {device}; {psutil.cpu_count()} {platform.machine()} cores.")
    print(f"Medians of {given.rounds} rounds, with the least and the most.", flush=True)
    found = [BENCHMARKS[name](setting) for name in given.names or BENCHMARKS]
    if targets := [target for its in found for target in its or ()]:
        print_targets(targets)


if __name__ == "__main__":
    main()
