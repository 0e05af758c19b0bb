"""The size of a model's weights, and how much of them is here. Nothing is downloaded."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import constants, errors, get_cached_repo_tree, snapshot_download
from msgspec import Struct

from batchmill.config import ModelConfig
from batchmill.doctor import DiskUse, check_disks
from batchmill.protocol import ServiceError
from batchmill_workers.profile.model_files import read_json

# vLLM loads the first kind that a model has, or when offline, the first that is here.
_KINDS = ("consolidated*.safetensors", "*.safetensors", "*.bin", "*.pt")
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
            return Weights(sum(files_loaded(_sizes(folder), _indexed(folder)).values()), 0)
        return _in_cache(model.source, model.engine.get("revision"))
    except (OSError, ValueError, ServiceError, errors.CachedRepoTreeNotFoundError):
        return None  # loading says what is wrong, if anything is


def _in_cache(source: str, revision: str | None) -> Weights:
    listed = {file.path: file.size for file in get_cached_repo_tree(source, revision=revision)}
    folder = Path(
        snapshot_download(
            source, revision=revision, allow_patterns="config.json", local_files_only=True
        )
    )
    here = _sizes(folder)
    if constants.HF_HUB_OFFLINE and (kinds := set(map(_kind_of, here)) - {None}):
        listed = {name: size for name, size in listed.items() if _kind_of(name) in kinds}
    loaded = files_loaded(listed, _indexed(folder))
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
    index = folder / "model.safetensors.index.json"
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
