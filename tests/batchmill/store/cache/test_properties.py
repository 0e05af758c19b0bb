"""Whatever changes between batches, exactly the rows that nobody has answered so run."""

import json
import random
from collections import Counter
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import pytest

import batchmill
from batchmill.config import ModelConfig
from batchmill.config.model import ProfileConfig
from batchmill.store.cache import collecting, writing
from batchmill.submit import lookup
from tests.compatibility.stored_data import TEMPLATE, write_model
from tests.support.http import running_api
from tests.support.properties import MORE
from tests.support.queue import Rig, use_storage

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rig")]

OF_MODEL = ("weights", "adapter", "template", "default")
OF_REQUEST = ("prompt", "schema", "owner", "name")


def config_for(world):
    """Writes the files of the model, in which each of two versions of a part can come back."""
    Path("model/model.safetensors").write_text(f"weights {world['weights']}")
    Path("lora/adapter_model.safetensors").write_text(f"adapter {world['adapter']}")
    template = TEMPLATE + "{# changed #}" if world["template"] else None
    return ModelConfig(
        "./model",
        adapters={"tuned": "./lora"},
        profile=ProfileConfig(chat_template=template),
        defaults={"top_p": 0.5} if world["default"] else {},
    )


def context_of(world):
    """All that a row's answer may depend on. An adapter touches only the rows that ask for it."""
    return tuple(v for part, v in world.items() if part != "adapter" or world["name"])


@pytest.mark.parametrize("seed", range(4 * MORE))
def test_exactly_the_new_rows_run(url, client, monkeypatch, seed):
    draw = random.Random(seed)
    is_http, is_greedy = seed % 2, seed // 2 % 2
    monkeypatch.setattr(writing, "BLOCK_BYTES", 9000)
    monkeypatch.setattr(writing, "OPEN_ENTRIES", 50)
    monkeypatch.setattr(collecting, "PARCELS_PER_STEP", 8)
    monkeypatch.setattr(lookup, "FEW_ROWS", draw.choice([0, 1000]))
    if draw.random() < 0.5:
        use_storage(client, "storage")
    write_model(Path("model"))
    Path("lora").mkdir()
    world, fresh = dict.fromkeys((*OF_MODEL, *OF_REQUEST), 0), count(100)
    texts = [draw.randrange(30) for _ in range(40)]
    given, seen = {}, set()  # the answer that each sample of each request has had, and all of those
    changes = [None, *draw.sample([*world, *world, None, None], 2 * len(world) + 2)]

    with ExitStack() as stack:
        address = stack.enter_context(running_api(url)) if is_http else url
        owners = {
            n: stack.enter_context(batchmill.Client(address, api_key=f"{name}-secret"))
            for n, name in enumerate(("ada", "bob"))
        }
        for step, change in enumerate(changes):
            if change:
                world[change] ^= 1
            new = [next(fresh) if draw.random() < 0.7 else draw.choice(texts) for _ in range(2)]
            texts = draw.sample(texts + new, len(texts) + 2)
            path = Path(f"in-{step}.jsonl")
            path.write_text("".join(f"{json.dumps({'n': n, 'at': step})}\n" for n in texts))
            names = {"own": "own", "tuned": "own"}
            with closing(Rig(url, names, f"s{step}", models={"own": config_for(world)})) as rig:
                replica = rig.add_replica("own") if draw.random() < 0.5 else None
                batch = owners[world["owner"]].submit(
                    path,
                    prompt="{{ n }}" + "0" * world["prompt"],
                    schema={"type": "integer"} if world["schema"] else None,
                    overrides={"temperature": 0 if is_greedy else 1},
                    model="tuned" if world["name"] else "own",
                    owner=("ada", "bob")[world["owner"]],
                    cache="c",
                )
                replica = replica or rig.add_replica("own")
                results, samples = list(batch.results()), Counter()
                ran = rig.engines[replica].sequences
            if draw.random() < 0.5:
                batch.delete()

            unknown = set()
            for n, result in zip(texts, results, strict=True):
                text = f"{n}{'0' * world['prompt']}"
                assert (result.content, result.metadata) == (text, {"n": n, "at": step})
                request = text, context_of(world | {"prompt": 0})
                key, samples[text] = (request, 0 if is_greedy else samples[text]), samples[text] + 1
                assert result.reused == (key in given and key not in unknown), (step, change, key)
                if not result.reused:
                    unknown.add(key)
                if not result.shared:
                    assert given.setdefault(key, result.body["id"]) == result.body["id"]
                    assert (result.body["id"] in seen) == result.reused
                    seen.add(result.body["id"])
            assert ran == len(unknown)
            assert len({result.body["id"] for result in results}) == len(results)
