"""A job of `run`, and the names by which its state folder, batches and cache are found again."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from batchmill.client import RunName
from batchmill.inputs import files
from batchmill.outputs import ArrayTask


class Job(Struct, frozen=True):
    """What a run reads, where it writes, and what it asks of each row."""

    sources: list[str]
    output: str | None  # a path or a URL; None is a stream
    model: str | None
    overrides: dict[str, Any]
    strict: bool = False
    dedupe: bool = True
    task: ArrayTask | None = None

    @property
    def name(self) -> str:
        """It tells this run from others on a service."""
        if self.output is None:
            return f"{files.STANDARD_INPUT} from {self.source(Path('/'))}"
        return (
            files.shown(self.output) if files.is_url(self.output) else os.path.realpath(self.output)
        )

    def source(self, root: Path) -> str:
        """What tells this input from others. Shards go by their folder, so that more can join."""
        names = [
            files.shown(address)
            if files.is_url(address) or address == files.STANDARD_INPUT
            else os.path.relpath(address, root)
            for address in self.sources
        ]
        if len(names) == 1:
            return names[0]
        return os.path.commonpath([name.lstrip("/") for name in names]) + "/"

    def state_folder(self) -> Path:
        """Beside the output, or in the working folder if that is not on this machine."""
        if self.output is not None and not files.is_url(self.output):
            path = Path(self.output)
            return Path(f"{path if path.name not in ('', '..') else path.resolve()}.batchmill")
        address = self.sources[0] if self.output is None else self.output
        stem = "stdin" if address == files.STANDARD_INPUT else Path(files.shown(address)).name
        return Path(re.sub(r"[*?[\]]", "_", stem) + ".batchmill")

    def estimate_folder(self) -> Path:
        """Where an estimate that names no output leaves its answers, for a run to take."""
        return replace(self, output=None).state_folder().with_suffix(".estimate.batchmill")

    def task_folders(self, root: Path) -> dict[ArrayTask, Path]:
        """The state folders that this output's tasks have within its own."""
        found = sorted(root.glob(f"tasks/{self.label(root)}.*"))
        return {task: folder for folder in found if (task := ArrayTask.ending(folder.name))}

    def own_folder(self, root: Path) -> Path:
        return root / "tasks" / f"{self.label(root)}{self.task.suffix}" if self.task else root

    def label(self, root: Path | None) -> str:
        """Of its batches. A state folder can move with its output."""
        name = self.name
        if root and self.output is None:
            name = f"{files.STANDARD_INPUT} from {self.source(root)}"
        elif root and not files.is_url(name):
            name = os.path.relpath(name, root.resolve())
        return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]

    def options(self, cache: str | None) -> dict[str, Any]:
        asked = {"model": self.model, "overrides": self.overrides, "cache": cache}
        return asked | {"strict": self.strict, "dedupe": self.dedupe}


def on_its_service(job: Job, cache: str | None) -> tuple[RunName, str]:
    """A run's name there, and its cache's, which by default is the output's."""
    cache = cache or "".join(c if c.isprintable() else "?" for c in job.name[-1000:])
    return RunName(hashlib.sha256(f"{job.label(None)}{cache}".encode()).hexdigest()[:16]), cache
