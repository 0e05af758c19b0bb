"""Whether this process may write, read and delete in a storage."""

import asyncio
from pathlib import Path

from batchmill.doctor.disks import DiskUse, check_disks, nearest_existing
from batchmill.doctor.finding import Finding
from batchmill.store import StorageUnavailable, without_secrets, write_probe


async def check_storage(url: str, is_new: bool) -> list[Finding]:
    """A service makes the folder of a new storage. That of one in use must be here already."""
    shown, probed, room = without_secrets(url), url, []
    remedy = "install its fsspec package, and give credentials that can write, list and delete"
    if folder := _folder(url):
        if not is_new and not await asyncio.to_thread(folder.is_dir):
            message = f"the queue keeps its rows in {shown}, which is not on this machine"
            return [Finding("storage", "failed", message, "mount it here, at the same path")]
        elsewhere = "set `storage` to another place"
        probed, remedy = str(nearest_existing(folder)), f"allow it, or {elsewhere}"
        room = check_disks([DiskUse("the storage", folder, elsewhere)])
        if room[0].status == "failed":
            return room
    try:
        probe = await write_probe(probed)
        await probe.purge()
    except StorageUnavailable as error:
        return [Finding("storage", "failed", str(error), remedy)]
    return [Finding("storage", "ok", f"can write, read and delete in {shown}"), *room]


def _folder(url: str) -> Path | None:
    path = url.removeprefix("file://")
    return None if "://" in path else Path(path).expanduser()
