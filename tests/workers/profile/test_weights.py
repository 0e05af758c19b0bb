import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from batchmill.config import ModelConfig
from batchmill.protocol import ServiceError
from batchmill_workers.engines import vllm_engine
from batchmill_workers.model import load_model
from batchmill_workers.profile import (
    Weights,
    check_room_for,
    format_arguments,
    locate,
    read_weights,
)
from batchmill_workers.profile.weights import files_loaded
from tests.support.machine import with_disks

SHARDS = {"model-00001-of-00002.safetensors": 5, "model-00002-of-00002.safetensors": 5}


@pytest.mark.parametrize(
    ("others", "indexed", "total"),
    [
        ({"original/model.safetensors": 99, "pytorch_model.bin": 99}, (), 10),
        ({"model.safetensors": 9}, (), 10),
        ({"consolidated.safetensors": 11}, SHARDS, 11),
        ({"mtp.safetensors": 1, "old.safetensors": 99}, [*SHARDS, "mtp.safetensors"], 11),
    ],
)
def test_a_second_copy_of_the_weights_is_not_counted(others, indexed, total):
    assert sum(files_loaded(SHARDS | others, indexed).values()) == total


def test_a_fetched_model_is_all_here_by_name_and_by_folder():
    name = "sentence-transformers/all-MiniLM-L6-v2"  # the hub lists its weights in several formats
    folder = locate(name)
    whole = Weights((folder / "model.safetensors").stat().st_size, 0)
    assert read_weights(ModelConfig(name)) == read_weights(ModelConfig(str(folder))) == whole


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Lists some files as the hub's, and puts the named ones and some blobs into its cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    commit, root = "a" * 40, tmp_path / "models--some--model"

    def write(listed, here=(), blobs=()):
        files = {name: {"size": size, "blob_id": name} for name, size in listed.items()}
        for name, text in {
            "refs/main": commit,
            f"trees/{commit}.json": json.dumps({"format_version": 1, "files": files}),
            f"snapshots/{commit}/config.json": "{}",
            **{f"snapshots/{commit}/{name}": "x" * listed[name] for name in here},
            **{f"blobs/{name}": "x" * listed.get(name, 5) for name in (*here, *blobs)},
        }.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return ModelConfig("some/model")

    return write


@pytest.mark.parametrize(
    ("here", "blobs", "expected"),
    [
        ([], [], Weights(10, 10)),
        ([], ["of-an-earlier-commit"], Weights(10, 5)),
        ([min(SHARDS)], [], Weights(10, 5)),
        ([min(SHARDS)], ["second.incomplete"], Weights(10, 5, 5)),
    ],
)
def test_what_is_still_to_download(cached, here, blobs, expected):
    assert read_weights(cached(SHARDS, here, blobs)) == expected


def test_offline_the_copy_that_is_here_is_the_one_that_loads(cached, monkeypatch):
    model = cached(SHARDS | {"consolidated.safetensors": 11}, here=SHARDS)
    assert read_weights(model).bytes_of_disk == 11
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_weights(model) == Weights(10, 0)


async def test_a_replica_starts_no_download_that_its_disk_cannot_hold(cached, monkeypatch):
    with_disks(monkeypatch, 9)
    with pytest.raises(ServiceError, match=r"some/model cannot load: only .* `modelCache`"):
        await vllm_engine.start(cached(SHARDS))
    check_room_for(cached(SHARDS, blobs=["another-replicas.incomplete"]))


def test_nothing_is_claimed_of_weights_that_load_another_way_or_have_no_listing():
    assert read_weights(ModelConfig(str(Path.cwd()), {"load_format": "dummy"})) is None
    assert read_weights(ModelConfig("never/fetched")) is None


@pytest.fixture
def mistral(tmp_path):
    def write(params, *names):
        (tmp_path / "params.json").write_text(json.dumps(params))
        (tmp_path / "consolidated.safetensors").write_text("x" * 11)
        for name in names:
            (tmp_path / name).write_text("x" * SHARDS[name] if name in SHARDS else "{}")
        return ModelConfig(str(tmp_path))

    return write


@pytest.mark.parametrize(("params", "total"), [({}, 11), ({"vision_encoder": {"a": 1}}, 10)])
def test_only_a_mistral_that_sees_loads_the_other_copy(mistral, params, total):
    model = mistral(params, "config.json", "model.safetensors.index.json", *SHARDS)
    assert read_weights(model) == Weights(total, 0)


@pytest.mark.parametrize(
    ("names", "cause"),
    [([], "only Mistral's own format"), (["config.json", "model.safetensors"], "would read both")],
)
def test_a_mistral_that_could_not_load_is_refused_from_its_list_of_files(mistral, names, cause):
    with pytest.raises(ServiceError, match=cause):
        load_model(mistral({"vision_encoder": {"a": 1}}, *names))


@pytest.mark.parametrize(
    "engine",
    [
        {"load_format": "mistral"},
        {"limit_mm_per_prompt": {"image": 0}},
        {"language_model_only": True},
    ],
)
def test_mistrals_own_format_is_left_to_a_user_who_asks_for_it_or_for_no_images(
    mistral, tmp_path, engine
):
    model = ModelConfig(mistral({"vision_encoder": {"a": 1}}).source, engine)
    assert format_arguments(model, tmp_path) == {}
