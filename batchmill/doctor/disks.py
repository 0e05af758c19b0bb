"""Whether the folders that Batchmill writes to have room."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct

from batchmill.doctor.finding import Finding, size_text

LEAST_BYTES = 1 << 20
SPARE_BYTES = 1 << 30


class DiskUse(Struct, frozen=True):
    purpose: str
    folder: Path  # it need not exist yet
    remedy: str  # how to put it elsewhere
    needs: int = LEAST_BYTES  # with less, it is certain to fail
    spare: int = SPARE_BYTES  # with less on top of that, it may


class Disk(Struct, frozen=True):
    device: int
    writable: bool
    free_bytes: int | None  # None where the file system does not tell, as some FUSE mounts
    reserve_bytes: int = 0  # what root may be able to use beyond that


def temp_use(needs: int = LEAST_BYTES) -> DiskUse:
    """Python's own choice would hide a full TMPDIR, by passing on to the next folder."""
    folder = Path(os.environ.get("TMPDIR") or "/tmp")
    return DiskUse("sorting rows", folder, "set TMPDIR to another folder", needs)


def nearest_existing(folder: Path) -> Path:
    folder = folder.absolute()
    return next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))


def read_disk(folder: Path) -> Disk:
    path = nearest_existing(folder)
    system = os.statvfs(path)
    device, writable = path.stat().st_dev, path.is_dir() and os.access(path, os.W_OK | os.X_OK)
    if not system.f_blocks:
        return Disk(device, writable, None)
    if system.f_files and not system.f_ffree:  # no file can be made, whatever the space
        return Disk(device, writable, 0)
    reserve = 0 if os.geteuid() else system.f_bfree - system.f_bavail
    return Disk(device, writable, system.f_bavail * system.f_frsize, reserve * system.f_frsize)


def check_disks(uses: Iterable[DiskUse]) -> list[Finding]:
    """One finding for each disk, since the folders on it share its room."""
    by_disk: dict[tuple[int, bool], tuple[Disk, list[DiskUse]]] = {}
    for use in uses:
        disk = read_disk(use.folder)
        _, sharing = by_disk.setdefault((disk.device, disk.writable), (disk, []))
        sharing.append(use)
    return [judge_disk(disk, sharing) for disk, sharing in by_disk.values()]


def judge_disk(disk: Disk, uses: Sequence[DiskUse]) -> Finding:
    needs = sum(use.needs for use in uses)
    names = ", ".join(f"{use.purpose} ({use.folder})" for use in uses)
    elsewhere = ", and ".join(dict.fromkeys(use.remedy for use in uses))
    if not disk.writable:
        message, remedy = f"cannot write the folder for {names}", f"allow it, or {elsewhere}"
        return Finding("disk", "failed" if needs else "warning", message, remedy)
    if (free := disk.free_bytes) is None:
        return Finding("disk", "skipped", f"the disk does not tell its free space for {names}")
    figures: dict[str, float] = {"free_bytes": free, "needed_bytes": needs}
    message, remedy = f"{size_text(free)} free for {names}", f"free some space, or {elsewhere}"
    if free + disk.reserve_bytes < needs:
        message = f"only {message}; at least {size_text(needs)} is needed"
        return Finding("disk", "failed", message, remedy, figures)
    if free < needs + max(use.spare for use in uses):
        return Finding("disk", "warning", f"only {message}", remedy, figures)
    return Finding("disk", "ok", message, None, figures)
