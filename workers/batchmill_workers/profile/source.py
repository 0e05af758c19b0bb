"""Finds a model's files from a folder or a hub name, without its weights."""

import hashlib
import re
import time
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
from msgspec import Struct
from tqdm import tqdm

from batchmill.config import ModelConfig
from batchmill.inputs import files
from batchmill.protocol import ServiceError
from batchmill_workers.profile.pooling import modules_of

_TEMPLATES = "additional_chat_templates"
_METADATA = (
    "*config.json",
    "params.json",
    "modules.json",
    "config_sentence_transformers.json",
    "tokenizer*",
    "*tokens*.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    f"{_TEMPLATES}/*",
    "*.model",
    "*.tiktoken",
)
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
_OF_TRAINING = ("optimizer*", "scheduler.pt", "scaler.pt", "rng_state*", "training_args.bin")
_PARTLY = "is only partly in the hub's cache"
_READ_WHOLE = 1 << 30
_SAMPLES, _SAMPLE_BYTES = 256, 1 << 14
_TENSOR_BYTES, _MAX_HEADER_BYTES = 4096, 100_000_000
_CLOCK_STEP_SECONDS = 2  # a file that changes twice within one keeps its times
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *given: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*given, **options)


def locate_for(model: ModelConfig, source: str | None = None, *, weights: bool = False) -> Path:
    """The folder of a config's model, or of another `source` in it, such as an adapter."""
    revision = None if source else model.engine.get("revision")
    return locate(source or model.source, revision, weights=weights, token=token_of(model))


def token_of(model: ModelConfig) -> str | bool | None:
    return model.engine.get("hf_token")


def locate(
    source: str,
    revision: str | None = None,
    *,
    weights: bool = False,
    token: str | bool | None = None,
) -> Path:
    """The folder that holds a model's metadata and tokenizer, fetched if need be."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if "://" in source:
        raise ServiceError(
            f"the model {files.shown(source)} is a URL, which is not supported; give its name on"
            " the hub, or copy it into a folder"
        )
    name, _, quantization = source.partition(":")
    if source.endswith(".gguf") or (quantization and _HUB_NAME.fullmatch(name)):
        raise ServiceError(
            f"the model {source} is named as GGUF, which is not supported; give a repository or"
            " a folder that has safetensors, such as one in FP8, AWQ or GPTQ"
        )
    if folder.exists():
        raise ServiceError(f"the model {source} is a file; give its folder")
    if not _HUB_NAME.fullmatch(source):
        raise ServiceError(f"the model folder {source} does not exist")
    try:
        return _fetch(source, revision, weights, token)
    except ServiceError:
        raise
    except errors.IncompleteSnapshotError as error:
        problem = f"{_PARTLY}: {error}"
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on the hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor on the hub; if it is private, set HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            reply = error.__cause__.response
            cause = f"the hub answered {reply.status_code} for {reply.url.path}"
        else:
            cause = "the hub cannot be reached"
        problem = f"is neither a folder nor in the hub's cache, and {cause}"
    except Exception as error:  # the hub's HTTP library has errors of its own
        problem = f"could not be fetched: {' '.join(str(error).split())}"
    raise ServiceError(f"the model {source} {problem}")


def _fetch(source: str, revision: str | None, weights: bool, token: str | bool | None) -> Path:
    """The hub's patterns match across folders, where there are checkpoints and other formats."""
    wanted, bar = ([*_METADATA, *_WEIGHTS], None) if weights else ([*_METADATA], _NoBar)
    fetch = partial(snapshot_download, source, revision=revision, token=token, tqdm_class=bar)
    folder = Path(fetch(allow_patterns=wanted, ignore_patterns=["*/*", *_OF_TRAINING]))
    inner = [f"{module.path}/{name}" for module in modules_of(folder) for name in wanted]
    inner = [pattern for pattern in (*inner, f"{_TEMPLATES}/*") if not pattern.startswith("/")]
    listed = (name for name in listing(source, folder) if any(fnmatch(name, p) for p in inner))
    if missing := [name for name in listed if not (folder / name).exists()]:
        try:
            fetch(revision=folder.name, allow_patterns=missing)
        except errors.LocalEntryNotFoundError:
            lack = f"it lacks {missing[0]}, and the hub cannot be reached"
            raise ServiceError(f"the model {source} {_PARTLY}: {lack}") from None
    return folder


def listing(source: str, folder: Path) -> dict[str, int]:
    """The size of each file of the model that `locate` gave this folder for, fetched or not."""
    if not Path(source).expanduser().is_dir():
        with suppress(errors.CachedRepoTreeNotFoundError):  # an older client filled the cache
            listed = get_cached_repo_tree(source, revision=folder.name)
            return {file.path: file.size for file in listed}
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}


def revision_of(folder: Path, closely: bool = False) -> str:
    """The hub's commit, or a digest that changes when a folder's weights or metadata do.

    `closely` also takes in its code, and a piece of every tensor of large weights. Fingerprints
    and the names of state folders hold the other digest, which must therefore stay as it is.
    """
    if folder.parent.name == "snapshots" and re.fullmatch(r"[0-9a-f]{40}", folder.name):
        return folder.name
    try:
        metadata, weights = (
            _files(folder, (*_METADATA, *["*.py"] * closely)),
            _files(folder, _WEIGHTS),
        )
        digest = hashlib.sha256()
        large = sum(file.stat().st_size for file in weights) > _READ_WHOLE
        for file in metadata + weights:
            read = _digest_of_samples if large and file in weights else _digest_of_all
            digest.update(file.name.encode() + _remembered(read, file))
            if closely and large and file.suffix == ".safetensors":
                digest.update(_remembered(_digest_of_tensors, file))
        return digest.hexdigest()[:40]
    except OSError as error:
        raise ServiceError(f"cannot read {error.filename}: {error.strerror}") from None


def _remembered(read: Callable[[Path], bytes], file: Path) -> bytes:
    """A file that has only just changed could change again with the same times."""
    stat = file.stat()
    if stat.st_ctime >= time.time() - _CLOCK_STEP_SECONDS:
        return read(file)
    return _read_once(read, file, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=4096)
def _read_once(read: Callable[[Path], bytes], file: Path, marks: object) -> bytes:
    return read(file)


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())


def _digest_of_all(file: Path) -> bytes:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()


def _digest_of_samples(file: Path) -> bytes:
    """Reading all of a large model takes minutes, and training changes it all over."""
    with file.open("rb") as opened:
        size = file.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        for number in range(_SAMPLES):
            opened.seek(size * number // _SAMPLES)
            digest.update(opened.read(_SAMPLE_BYTES))
        return digest.digest()


class _Tensor(Struct):
    data_offsets: tuple[int, int] = (0, 0)


def _digest_of_tensors(file: Path) -> bytes:
    """Of the middle of each, since tuning may leave all but a few small ones as they were."""
    digest = hashlib.sha256()
    with file.open("rb", buffering=0) as opened, suppress(msgspec.DecodeError):  # a load says why
        header = opened.read(min(int.from_bytes(opened.read(8), "little"), _MAX_HEADER_BYTES))
        tensors = msgspec.json.decode(header, type=dict[str, _Tensor | None])
        for start, end in sorted(each.data_offsets for each in tensors.values() if each):
            size = max(0, min(end - start, _TENSOR_BYTES))
            opened.seek(8 + len(header) + max(0, (start + end - size) // 2))
            digest.update(opened.read(size))
    return digest.digest()
