"""Finds a model's files from a folder or a hub name, without its weights."""

import hashlib
import re
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from batchmill.protocol import ServiceError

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
    "additional_chat_templates/*",
    "*.model",
    "*.tiktoken",
)
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
_READ_WHOLE = 1 << 30
_SAMPLES, _SAMPLE_BYTES = 256, 1 << 14
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(source: str, revision: str | None = None, *, weights: bool = False) -> Path:
    """The folder that holds a model's metadata and tokenizer, fetched if need be."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise ServiceError(f"the model {source} is a file; give its folder")
    if not _HUB_NAME.fullmatch(source):
        raise ServiceError(f"the model folder {source} does not exist")
    wanted = [*_METADATA, *(_WEIGHTS if weights else ())]
    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=wanted))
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


def revision_of(folder: Path) -> str:
    """The hub's commit, or a digest that changes when a folder's weights or metadata do."""
    if folder.parent.name == "snapshots" and re.fullmatch(r"[0-9a-f]{40}", folder.name):
        return folder.name
    digest = hashlib.sha256()
    try:
        weights = _files(folder, _WEIGHTS)
        large = sum(file.stat().st_size for file in weights) > _READ_WHOLE
        for file in _files(folder, _METADATA) + weights:
            digest.update(file.name.encode() + _digest(file, sampled=large and file in weights))
    except OSError as error:
        raise ServiceError(f"cannot read {error.filename}: {error.strerror}") from None
    return digest.hexdigest()[:40]


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())


def _digest(file: Path, sampled: bool) -> bytes:
    """Reading all of a large model takes minutes, and training changes it all over."""
    with file.open("rb") as opened:
        if not sampled:
            return hashlib.file_digest(opened, "sha256").digest()
        size = file.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        for number in range(_SAMPLES):
            opened.seek(size * number // _SAMPLES)
            digest.update(opened.read(_SAMPLE_BYTES))
        return digest.digest()
