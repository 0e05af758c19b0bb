import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from batchmill.config import ModelConfig
from batchmill_router.doctor import weights
from batchmill_router.doctor.weights import Weights, files_loaded, read_weights
from batchmill_workers.profile import locate
from tests.support.queue import MODEL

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


def test_the_test_model_is_all_here_by_name_and_by_folder():
    folder = locate(MODEL)
    whole = Weights((folder / "model.safetensors").stat().st_size, 0)
    assert read_weights(ModelConfig(MODEL)) == read_weights(ModelConfig(str(folder))) == whole


def test_weights_that_an_earlier_commit_downloaded_are_not_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    commit, root = "a" * 40, tmp_path / "models--some--model"
    files = {name: {"size": size, "blob_id": name} for name, size in SHARDS.items()}
    for name, text in {
        "refs/main": commit,
        f"trees/{commit}.json": json.dumps({"format_version": 1, "files": files}),
        f"snapshots/{commit}/config.json": "{}",
        "blobs/other": "",
    }.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(text)
    assert read_weights(ModelConfig("some/model")) == Weights(10, 10)
    (root / "blobs/first").write_text("12345")
    assert read_weights(ModelConfig("some/model")) == Weights(10, 5)


def test_nothing_is_claimed_of_weights_that_load_another_way_or_have_no_listing():
    assert read_weights(ModelConfig(str(Path.cwd()), {"load_format": "dummy"})) is None
    assert read_weights(ModelConfig("never/fetched")) is None


@pytest.mark.parametrize(
    ("found", "is_offline", "status"),
    [
        (Weights(9, 0), True, "ok"),
        (Weights(9, 9), False, "ok"),
        (Weights(9, 9), True, "failed"),
        (Weights(0, 0), False, "failed"),
        (None, True, "skipped"),
    ],
)
def test_weights_must_be_here_or_within_reach(found, is_offline, status):
    assert weights.judge_weights("m", found, is_offline).status == status


def test_weights_that_are_too_large_are_only_a_warning():
    assert weights.judge_fit("m", Weights(9, 0), 10, on_cpu=False).status == "ok"
    finding = weights.judge_fit("m", Weights(9, 0), 8, on_cpu=False)
    assert finding.status == "warning"
    assert "tensor_parallel_size" in finding.remedy
