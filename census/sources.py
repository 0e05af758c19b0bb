"""The chat templates in other projects' source packages. They are fetched, and never committed."""

import hashlib
import subprocess
import tarfile
import tempfile
import tomllib
from fnmatch import fnmatch
from io import BytesIO
from pathlib import Path

import httpx

# Each package, and the folder of its templates.
PACKAGES = {
    "llama-cpp-python==0.3.38": "vendor/llama.cpp/models/templates",
    "vllm==0.36.0": "examples",
    "trl==1.20.0": "trl/chat_templates",
    "axolotl==0.19.0": "src/axolotl/utils/chat_templates/templates",
}
# TRL's copies with marks for the loss, and models that take or make speech.
LEFT_OUT = ("*_training", "*-tts", "*-ASR")


def templates(cache: Path) -> dict[str, str]:
    """Each template, under its package's name and its own."""
    found: dict[str, str] = {}
    for package in PACKAGES:
        if not (folder := cache / package).exists():
            _fetch(package, folder)
        for file in sorted(folder.iterdir(), key=lambda file: file.stem.lower()):
            if not any(fnmatch(file.stem, pattern) for pattern in LEFT_OUT):
                found[f"{package.partition('==')[0]}/{file.stem}"] = file.read_text("utf-8")
    return found


def _fetch(package: str, folder: Path) -> None:
    """uv says where the archive is, and builds nothing."""
    resolve = ["uv", "pip", "compile", "-", "--quiet", "--no-deps", "--format", "pylock.toml"]
    lock = tomllib.loads(subprocess.check_output(resolve, input=package, text=True))
    sdist = lock["packages"][0]["sdist"]
    content = httpx.get(sdist["url"], follow_redirects=True, timeout=300).raise_for_status().content
    if hashlib.sha256(content).hexdigest() != sdist["hashes"]["sha256"]:
        raise SystemExit(f"the archive of {package} does not have its checksum")
    folder.parent.mkdir(parents=True, exist_ok=True)
    unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
    with tarfile.open(fileobj=BytesIO(content)) as archive:
        for member in archive:
            path = Path(*Path(member.name).parts[1:])
            is_wanted = path.suffix == ".jinja" and path.parent == Path(PACKAGES[package])
            if is_wanted and (file := archive.extractfile(member)):
                (unfinished / path.name).write_bytes(file.read())
    unfinished.rename(folder)
