"""Where packed rows and records live: in Redis, or in a storage that Redis holds references to."""

import asyncio
import errno
import functools
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import structlog

from batchmill.protocol import QueueUnavailable, missing_extra
from batchmill.store.connection import Connection, without_secrets
from batchmill.store.packed import Damaged

REFERENCE = b"@"  # packed data starts with zstd's magic number instead
_OF_ONE_OBJECT = (errno.EIO, errno.EBADMSG, errno.EISDIR)  # errors that a bad sector can give
THREADS = 32
READS_PER_THREAD = 4

T = TypeVar("T")


class StorageUnavailable(QueueUnavailable):
    pass


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """Under Serve a loop's own pool has five threads, which a few slow calls would fill."""
    return ThreadPoolExecutor(THREADS, "storage")


os.register_at_fork(after_in_child=_threads.cache_clear)


class ObjectStore:
    """The objects of one batch, one uploaded file, or one segment of a cache.

    Each is written once, under a new name, before Redis hears of it. A crash in between therefore
    leaves only an unused object, which goes when the batch does.
    """

    def __init__(self, storage: str, batch: str, is_new: bool = False) -> None:
        """Only a new one makes its folder. Any other would make it under a mount that has gone."""
        self._is_new = is_new
        self._storage = storage  # empty: everything stays in Redis
        self._batch = batch
        self._turn = asyncio.Semaphore(THREADS // 2)  # so that others never wait behind its queue
        self._is_stopped = False

    async def put(self, label: str, packed: bytes) -> bytes:
        """Return what Redis should hold."""
        return (await self.put_all({label: packed}))[0]

    async def put_all(self, objects: Mapping[str, bytes]) -> list[bytes]:
        """The same for several, by their labels."""
        if not self._storage:
            return list(objects.values())
        named = {f"{label}-{secrets.token_hex(4)}": packed for label, packed in objects.items()}

        def write(files: Any, folder: str, name: str) -> None:
            if self._is_stopped:
                raise OSError("the writing was stopped")
            _write(files, folder, name, named[name], self._is_new)

        await self._for_each(write, list(named), len(named))
        return [REFERENCE + name.encode() for name in named]

    def stop(self) -> None:
        """The writes that have not begun fail at once."""
        self._is_stopped = True

    async def get(self, held: bytes) -> bytes:
        """Raises `Damaged` for an object that is missing or cannot be read."""
        if not self._is_reference(held):
            return held
        found = await self._use(lambda files, folder: _read(files, folder, _name_in(held)))
        if isinstance(found, Damaged):
            raise found
        return found

    async def get_all(self, held: Iterable[bytes]) -> dict[bytes, bytes]:
        """Each object under what Redis holds for it. Those that are damaged are left out."""
        found: dict[bytes, bytes | Damaged] = {each: each for each in held}
        references = [*filter(self._is_reference, found)]
        read = await self._for_each(_read, [*map(_name_in, references)], READS_PER_THREAD)
        found.update(zip(references, read, strict=True))
        return {each: content for each, content in found.items() if isinstance(content, bytes)}

    async def remove(self, held: bytes) -> None:
        """For one that another has replaced. If this fails, it goes with the rest."""
        if self._is_reference(held):
            with suppress(StorageUnavailable):
                await self._use(lambda files, at: files.rm_file(f"{at}/{_name_in(held)}"))

    async def has_neighbours(self) -> bool:
        """Whether the storage has anything else."""
        with suppress(StorageUnavailable):
            return await self._use(lambda files, at: bool(files.ls(at.rpartition("/")[0])))
        return False

    async def purge(self) -> None:
        if self._storage:
            await self._use(_remove)

    def _is_reference(self, held: bytes) -> bool:
        return bool(self._storage) and held.startswith(REFERENCE)

    async def _for_each(
        self, action: Callable[[Any, str, str], T], names: list[str], per_thread: int
    ) -> list[T]:
        """In a folder names share threads, since waking one costs more than a small file does."""

        async def for_some(some: list[str]) -> list[T]:
            async with self._turn:
                return await self._use(lambda files, at: [action(files, at, n) for n in some])

        count = 1 if "://" in self._storage else per_thread
        running = (for_some(names[first : first + count]) for first in range(0, len(names), count))
        results: list[T] = []
        for outcome in await asyncio.gather(*running, return_exceptions=True):
            if isinstance(outcome, BaseException):  # and now none is still at work
                raise outcome
            results += outcome
        return results

    async def _use(self, action: Callable[[Any, str], T]) -> T:
        def act() -> T:
            import fsspec  # slow to import, and most commands never need it

            files, root = fsspec.url_to_fs(self._storage)
            return action(files, f"{root.rstrip('/')}/{self._batch}")

        try:
            return await asyncio.get_running_loop().run_in_executor(_threads(), act)
        except Exception as error:  # each of fsspec's back ends has errors of its own
            where = without_secrets(self._storage)
            cause = f"{type(error).__name__}: {error}"  # the repr of an OSError lacks its path
            cause = missing_extra(where, error) or cause
            raise StorageUnavailable(f"cannot use the storage {where}: {cause}") from error


def _name_in(reference: bytes) -> str:
    return reference.removeprefix(REFERENCE).decode(errors="replace")


def _read(files: Any, folder: str, name: str) -> bytes | Damaged:
    path = f"{folder}/{name}"
    try:
        return bytes(files.cat_file(path, max_concurrency=1))  # or s3fs first asks for its size
    except FileNotFoundError:
        # With the whole folder gone, the storage is more likely not mounted here than damaged.
        files.invalidate_cache()
        if not files.exists(folder):
            raise
        return Damaged("is missing")
    except OSError as error:
        if error.errno not in _OF_ONE_OBJECT:
            raise
        others = [other for other in files.ls(folder, detail=False) if not other.endswith(name)]
        if not any(_is_readable(files, other) for other in others[:8]):
            raise
        if _is_readable(files, path):
            return bytes(files.cat_file(path))
        return Damaged(f"cannot be read ({error.strerror})")


def _is_readable(files: Any, path: str) -> bool:
    try:
        files.cat_file(path)
    except OSError:
        return False
    return True


def _write(files: Any, folder: str, name: str, packed: bytes, make_folder: bool) -> None:
    if not getattr(files, "local_file", False):
        files.pipe_file(f"{folder}/{name}", packed)
        return
    if make_folder:
        files.makedirs(folder, exist_ok=True)
    with files.open(f"{folder}/{name}", "wb") as file:
        file.write(packed)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave Redis with a reference to nothing


def _remove(files: Any, folder: str) -> None:
    files.invalidate_cache()
    with suppress(FileNotFoundError):
        files.rm(folder, recursive=True)
    # s3fs drops the errors of a bulk delete. That of a single object raises, with the cause.
    files.invalidate_cache()
    for path in files.find(folder):
        with suppress(FileNotFoundError):
            files.rm_file(path)
    if getattr(files, "local_file", False):  # a second remover makes the first call give up
        with suppress(FileNotFoundError):
            files.rm(folder, recursive=True)


def _absolute(storage: str) -> str:
    return storage if "://" in storage else str(Path(storage).expanduser().absolute())


async def write_probe(url: str) -> ObjectStore:
    """Write and read an object, or raise `StorageUnavailable`. The caller purges it."""
    probe = ObjectStore(url, f"probe-{secrets.token_hex(6)}", is_new=True)
    await probe.get(await probe.put("probe", b"probe"))
    return probe


async def storage_in_use(connection: Connection) -> str | None:
    """Where new batches on this queue go, unless they stay in Redis."""
    url = await connection.run("storage", peek=True)
    return url.decode() if url else None


async def choose_storage(
    connection: Connection, url: str | None, id: str | None = None
) -> str | None:
    """Send new batches on this queue to `url`, once it has proved usable, or keep them in Redis.

    Batches remember their storage by `id`, which is the URL unless the storage can move.
    Returns the URL in use until now.
    """
    if url:
        url = _absolute(url)
        probe = await write_probe(url)
        try:
            await probe.purge()
        except StorageUnavailable as error:  # batches still run, and `delete` says the same
            structlog.get_logger().warning("storage_cannot_delete", cause=str(error))
    before = await connection.run("storage", id=url and (id or url), url=url)
    return before.decode() if before else None


async def adopt_storage(
    connection: Connection, url: str | None, id: str | None = None, *, alone: bool
) -> None:
    """Apply a starting service's `storage`. If it has none, any that are running decide."""
    if (url or alone) and (before := await choose_storage(connection, url, id)) and not url:
        structlog.get_logger().warning("storage_turned_off", was=without_secrets(before))
