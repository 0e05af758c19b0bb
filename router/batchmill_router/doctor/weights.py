"""The size of a model's weights, and whether they can be had and held. Nothing is downloaded."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
from msgspec import Struct

from batchmill.config import ModelConfig
from batchmill.doctor import Finding, size_text
from batchmill.protocol import ServiceError
from batchmill_workers.profile import read_json

# vLLM loads the first kind that a model has.
_KINDS = ("consolidated*.safetensors", "*.safetensors", "*.bin", "*.pt")
# With one of these, it loads other files, or keeps them elsewhere.
_OTHER_LOADING = ("load_format", "download_dir", "ignore_patterns", "model_weights")


class Weights(Struct, frozen=True):
    total_bytes: int
    missing_bytes: int  # what has yet to be downloaded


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
    loaded, here = files_loaded(listed, _indexed(folder)), _sizes(folder)
    # A new commit of a model mostly has the weights of the last, which are among the blobs.
    blobs = Counter(blob.stat().st_size for blob in folder.parents[1].glob("blobs/*"))
    missing = Counter(size for name, size in loaded.items() if name not in here) - blobs
    return Weights(sum(loaded.values()), sum(missing.elements()))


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


def judge_weights(name: str, weights: Weights | None, is_offline: bool) -> Finding:
    if weights is None:
        return Finding("weights", "skipped", f"{name}: only loading can tell of its weights")
    total, missing = weights.total_bytes, weights.missing_bytes
    figures: dict[str, float] = {"total_bytes": total, "missing_bytes": missing}
    if not total:
        remedy = "name a model that has .safetensors or .bin files"
        return Finding("weights", "failed", f"{name} has no weights", remedy, figures)
    message = f"{name} has {size_text(total)}"
    if not missing:
        return Finding("weights", "ok", f"{message}, all on this machine", None, figures)
    message += f", with {size_text(missing)} still to download"
    if is_offline:
        remedy = "unset HF_HUB_OFFLINE, or give a folder that has them"
        return Finding("weights", "failed", message, remedy, figures)
    return Finding("weights", "ok", message, None, figures)


def judge_fit(name: str, weights: Weights, room: float, on_cpu: bool) -> Finding:
    """Never a failure: a smaller `dtype`, quantizing as it loads or offloading can make it fit."""
    message = f"a replica of {name} has {size_text(room)} for its weights and its KV cache"
    figures = {"room_bytes": room}
    if weights.total_bytes < room:
        return Finding("memory", "ok", message, None, figures)
    message += f", and the weights alone are {size_text(weights.total_bytes)}"
    more = "free some memory" if on_cpu else "raise the engine argument `tensor_parallel_size`"
    return Finding("memory", "warning", message, f"{more}, or use a smaller model", figures)
