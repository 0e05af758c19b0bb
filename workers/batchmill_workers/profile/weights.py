"""The size of a model's weights, and how much of them is here. Nothing is downloaded."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from fnmatch import filter as matching
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_cached_repo_tree, snapshot_download
from msgspec import Struct

from batchmill.config import ModelConfig
from batchmill.doctor import DiskUse, check_disks
from batchmill.protocol import ServiceError
from batchmill_workers.profile.model_files import read_json
from batchmill_workers.profile.source import listing

_MISTRALS = "consolidated*.safetensors"
_INDEX = "model.safetensors.index.json"
# vLLM loads the first kind that a model has, or when offline, the first that is here.
_KINDS = (_MISTRALS, "*.safetensors", "*.bin", "*.pt")
# With one of these, it loads other files, or keeps them elsewhere.
_OTHER_LOADING = ("load_format", "download_dir", "ignore_patterns", "model_weights")


class Weights(Struct, frozen=True):
    total_bytes: int
    missing_bytes: int  # what has yet to be downloaded
    partial_bytes: int = 0  # in downloads that have not ended, such as another replica's

    @property
    def bytes_of_disk(self) -> int:
        """The least room that loading will take."""
        return 0 if constants.HF_HUB_OFFLINE else max(0, self.missing_bytes - self.partial_bytes)


def read_weights(model: ModelConfig) -> Weights | None:
    """From a folder, or what `locate` has left in the hub's cache. None if there is no telling."""
    if any(model.engine.get(name) not in (None, "auto") for name in _OTHER_LOADING):
        return None
    try:
        if (folder := Path(model.source).expanduser()).is_dir():
            return Weights(sum(_loaded(model, folder, _sizes(folder)).values()), 0)
        return _in_cache(model)
    except (OSError, ValueError, ServiceError, errors.CachedRepoTreeNotFoundError):
        return None  # loading says what is wrong, if anything is


def format_arguments(model: ModelConfig, folder: Path) -> dict[str, Any]:
    """Engine arguments that choose among a model's formats. Raises `ServiceError` if none can run.

    In Mistral's own format, a model that sees images works only with Mistral's own tokenizer, and
    that cannot read a chat template's tokens from text.
    """
    given, file = model.engine, folder / "params.json"
    is_chosen = "mistral" in map(given.get, ("config_format", "load_format", "tokenizer_mode"))
    if is_chosen or not file.exists():
        return {}
    params, names = read_json(file), listing(model.source, folder)
    sees = params.get("vision_encoder") or "vision_encoder_args" in (params.get("multimodal") or {})
    if not (sees and matching(names, _MISTRALS)):
        return {}
    cannot = f"the model {model.source} cannot load: it"
    if "config.json" not in names or not matching(names, "model*.safetensors"):
        limits = given.get("limit_mm_per_prompt")
        if given.get("language_model_only") or (
            isinstance(limits, dict) and limits.get("image") == 0
        ):
            return {}
        raise ServiceError(
            f"{cannot} takes images and has only Mistral's own format, which is not supported;"
            " use a copy in the format of Transformers, with config.json and model.safetensors"
        )
    if _INDEX not in names and (both := [*folder.glob(_MISTRALS)]):
        raise ServiceError(
            f"{cannot} has its weights in two formats, and vLLM would read both; remove {both[0]}"
        )
    return {"config_format": "hf", "load_format": "hf", "ignore_patterns": [_MISTRALS]}


def _loaded(model: ModelConfig, folder: Path, sizes: dict[str, int]) -> dict[str, int]:
    if format_arguments(model, folder):
        sizes = {name: size for name, size in sizes.items() if not fnmatch(name, _MISTRALS)}
    return files_loaded(sizes, _indexed(folder))


def _in_cache(model: ModelConfig) -> Weights:
    source, revision = model.source, model.engine.get("revision")
    listed = {file.path: file.size for file in get_cached_repo_tree(source, revision=revision)}
    folder = Path(
        snapshot_download(
            source, revision=revision, allow_patterns="config.json", local_files_only=True
        )
    )
    here = _sizes(folder)
    if constants.HF_HUB_OFFLINE and (kinds := set(map(_kind_of, here)) - {None}):
        listed = {name: size for name, size in listed.items() if _kind_of(name) in kinds}
    loaded = _loaded(model, folder, listed)
    blobs = {blob: blob.stat().st_size for blob in folder.parents[1].glob("blobs/*")}
    partial = sum(blobs.pop(blob) for blob in list(blobs) if blob.suffix == ".incomplete")
    # A new commit of a model mostly has the weights of the last, which are among the blobs.
    unused = Counter(blobs.values()) - Counter(here.values())
    missing = Counter(size for name, size in loaded.items() if name not in here) - unused
    return Weights(sum(loaded.values()), sum(missing.elements()), partial)


def _kind_of(name: str) -> str | None:
    return next((kind for kind in _KINDS if fnmatch(name, kind)), None)


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}


def _indexed(folder: Path) -> set[str]:
    index = folder / _INDEX
    return set(dict(read_json(index).get("weight_map") or {}).values()) if index.exists() else set()


def files_loaded(sizes: Mapping[str, int], indexed: Collection[str]) -> dict[str, int]:
    """Of a model's files, those that vLLM loads. A repository can hold its weights twice."""
    for kind in _KINDS:
        if kind == "*.safetensors" and indexed:
            return {name: size for name, size in sizes.items() if name in indexed}
        copies: dict[str, dict[str, int]] = defaultdict(dict)
        for name, size in sizes.items():
            if "/" not in name and fnmatch(name, kind):
                copies[re.sub(r"\d+-of-", "", name)][name] = size
        if copies:
            return max(copies.values(), key=lambda shards: sum(shards.values()))
    return {}


def check_room_for(model: ModelConfig) -> None:
    """Refuse a download that must fail. Kubernetes would evict its pod, and start it again."""
    if (weights := read_weights(model)) and (needs := weights.bytes_of_disk):
        remedy = "set HF_HOME to another folder, or in the Helm chart, `disk` or `modelCache`"
        (finding,) = check_disks([DiskUse("models", Path(constants.HF_HUB_CACHE), remedy, needs)])
        if finding.status == "failed":
            raise ServiceError(f"the model {model.source} cannot load: {finding}")
