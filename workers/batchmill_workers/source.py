"""Finds a model's files from a folder or a hub name, without its weights."""

import hashlib
import re
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from batchmill.errors import ServiceError

_METADATA = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py")
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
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
    except errors.LocalEntryNotFoundError:
        problem = "is neither a folder nor in the hub's cache, and the hub cannot be reached"
    except Exception as error:  # the hub's HTTP library has errors of its own
        problem = f"could not be fetched: {' '.join(str(error).split())}"
    raise ServiceError(f"the model {source} {problem}")


def revision_of(folder: Path) -> str:
    """The hub's commit, or a digest that changes when a folder's weights or metadata do."""
    if folder.parent.name == "snapshots" and re.fullmatch(r"[0-9a-f]{40}", folder.name):
        return folder.name
    digest = hashlib.sha256()
    try:
        for file in _files(folder, _METADATA):
            digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
        for file in _files(folder, _WEIGHTS):
            # Reading all of a large model would take minutes, so its time of writing stands in.
            stat = file.stat()
            digest.update(f"{file.name} {stat.st_size} {stat.st_mtime_ns}".encode())
    except OSError as error:
        raise ServiceError(f"cannot read {error.filename}: {error.strerror}") from None
    return digest.hexdigest()[:40]


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
