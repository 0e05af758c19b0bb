"""The files of an output folder, on a disk or at an fsspec URL."""

import re
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

from batchmill.inputs import files
from batchmill.outputs.files import replacing
from batchmill.outputs.folder.array_task import ArrayTask
from batchmill.outputs.folder.manifest import PRIVATE, WRITER, digest_of
from batchmill.protocol import BatchmillError, InvalidInput, missing_extra

THREADS = 32
FOOTER_BYTES = 64 << 10  # read at a time
UNFINISHED_NAME = re.compile(r"(.*/)?\.batchmill-folder-[0-9a-f]{16}\.part")

# What each file system calls a file's checksum, and its times. Locally, `created` is the ctime.
_CHECKSUMS = ("ETag", "etag", "blob_id", "CRC")
_TIMES = ("mtime", "created", "Last-Modified", "modification_time", "modify")

S = TypeVar("S")
T = TypeVar("T")


class TakenOver(InvalidInput):
    pass


def version_in(info: Mapping[str, Any]) -> str | None:
    """It changes whenever the file does. A pipe has none."""
    checksums, times = ([str(info[n]) for n in its if info.get(n)] for its in (_CHECKSUMS, _TIMES))
    signs = checksums[:1] or times
    return digest_of([info.get("size"), signs]) if signs and info["type"] == "file" else None


def side_by_side(call: Callable[[S], T], items: Iterable[S], most: int = THREADS) -> Iterator[T]:
    """For calls that mostly wait for a server. Only `most` results are held at a time."""
    source = iter(items)
    with ThreadPoolExecutor(most) as threads:
        while some := list(islice(source, most)):
            yield from threads.map(call, some)


class FolderStorage:
    """A name is a path within the folder."""

    def __init__(self, address: str) -> None:
        self.name = files.shown(address)
        with self._explained():
            self._system, root = files.located(address, use_listings_cache=False)
        self.root: str = root.rstrip("/")
        self.is_local = getattr(self._system, "local_file", False)
        self._claim: tuple[str, bytes] | None = None  # a file's name, and its content

    def path_of(self, address: str) -> str | None:
        """In the form of `root`, if the address is on the same kind of file system."""
        with files.explained(files.shown(address)):
            system, path = files.located(address)
        return path if type(system) is type(self._system) else None

    def versions(self) -> dict[str, str | None]:
        """Of each file, by its name."""
        return self._versions_in("") | self._versions_in(f"{PRIVATE}/")

    def writers(self) -> list[str]:
        """The names of the claims, of which some may be those of killed runs."""
        return [name for name in self._versions_in("") if name.startswith(WRITER)]

    def version(self, name: str) -> str | None:
        with self._explained():
            return version_in(self._system.info(f"{self.root}/{name}"))

    @contextmanager
    def claimed(self, task: ArrayTask | None = None) -> Iterator[None]:
        """An earlier run that is still going fails at its next change. The tasks of one array
        leave each other alone.

        An object store has no lock, and one that a killed run left would stop every later run.
        """

        def count_in(name: str) -> int | None:
            return its.count if (its := ArrayTask.ending(name)) else None

        with self.claimed_as(own := WRITER + (task.suffix if task else "")):
            self.remove([name for name in self.writers() if count_in(name) != count_in(own)])
            yield

    @contextmanager
    def claimed_as(self, name: str) -> Iterator[None]:
        """Raises `TakenOver`. It takes over only from a run that has the same name."""
        with self.writing(name) as file:
            file.write(claim := secrets.token_hex(8).encode())
        self._claim = name, claim
        try:
            yield
        except BatchmillError:
            self._check_claim()  # the likelier cause, since a later run deletes this one's batches
            raise
        finally:
            with suppress(InvalidInput):
                self.remove([name])
            self._claim = None

    def read(self, name: str) -> bytes:
        with self._explained():
            return bytes(self._system.cat_file(f"{self.root}/{name}"))

    @contextmanager
    def reading(self, name: str) -> Iterator[IO[bytes]]:
        path = f"{self.root}/{name}"
        with self._explained(), self._system.open(path, block_size=FOOTER_BYTES) as file:
            yield file

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """The file appears whole, or not at all."""
        path = f"{self.root}/{name}"
        if self.is_local:
            with self._explained(OSError):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                with replacing(Path(path), f"folder-{secrets.token_hex(8)}") as file:
                    yield file
                    self._check_claim()
            return
        # A file of fsspec's own would be committed even if its writer failed half way. This one
        # has no name, so that a run that is killed leaves nothing behind.
        with self._explained(OSError), tempfile.TemporaryFile() as scratch:
            yield scratch
            scratch.flush()
            scratch.seek(0)
            self._check_claim()
            with self._explained():
                self._system.put_file(f"/dev/fd/{scratch.fileno()}", path)

    def remove(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            with self._explained(), suppress(FileNotFoundError):
                self._system.rm_file(f"{self.root}/{name}")

        self._check_claim()
        list(side_by_side(remove, names))

    def _versions_in(self, within: str) -> dict[str, str | None]:
        found = {}
        with self._explained(), suppress(FileNotFoundError):
            for info in self._system.ls(f"{self.root}/{within}", detail=True):
                if info["type"] != "directory":
                    found[within + info["name"].rpartition("/")[2]] = version_in(info)
        return found

    def _check_claim(self) -> None:
        if self._claim is None:
            return
        name, claim = self._claim
        with self._explained(), suppress(FileNotFoundError):
            if self._system.cat_file(f"{self.root}/{name}") == claim:
                return
        raise TakenOver(
            f"cannot write {self.name}: a later run has taken it over, or it was deleted; the "
            "cache has this run's answers. Run one command at a time for each folder"
        )

    @contextmanager
    def _explained(self, kind: type[Exception] = Exception) -> Iterator[None]:
        """Each file system has exceptions of its own."""
        try:
            yield
        except BatchmillError:
            raise
        except kind as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            cause = re.sub(r"\w+://[^\s'\"]+", lambda url: files.shown(url[0]), cause)
            cause = missing_extra(self.name, error) or cause
            raise InvalidInput(f"cannot write {self.name}: {cause}") from error
