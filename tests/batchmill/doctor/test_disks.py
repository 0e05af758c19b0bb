import os
from pathlib import Path

import pytest

from batchmill.doctor.disks import Disk, DiskUse, check_disks, judge_disk
from tests.support.machine import GIB, with_disks


def use(needs, folder="not/made/yet"):
    return DiskUse("rows", Path(folder), "move them", needs)


@pytest.mark.parametrize(
    ("disk", "needs", "status"),
    [
        (Disk(1, True, 5 * GIB), GIB, "ok"),
        (Disk(1, True, GIB + 1), GIB, "warning"),
        (Disk(1, True, GIB - 1), GIB, "failed"),
        (Disk(1, True, 0), 0, "warning"),
        (Disk(1, False, 5 * GIB), GIB, "failed"),
        (Disk(1, False, 5 * GIB), 0, "warning"),
    ],
)
def test_a_disk_fails_only_for_what_is_certain_to_be_written(disk, needs, status):
    finding = judge_disk(disk, [use(needs)])
    assert finding.status == status
    assert status == "ok" or finding.remedy.endswith("move them")


def test_folders_on_one_disk_share_its_room_and_are_not_made(monkeypatch):
    with_disks(monkeypatch, 5 * GIB)
    (finding,) = check_disks([use(3 * GIB, "a"), use(3 * GIB, "b")])
    assert finding.status == "failed"
    assert "at least 6.0 GiB" in finding.message
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("figures", "user", "status"),
    [
        ({"free": 9 * GIB, "inodes": 0}, 0, "failed"),
        ({"free": 0, "total": 0}, 0, "skipped"),
        ({"free": 0, "reserve": 9 * GIB}, 1000, "failed"),
        ({"free": 0, "reserve": 9 * GIB}, 0, "warning"),
    ],
)
def test_inodes_and_roots_reserve_count(monkeypatch, figures, user, status):
    with_disks(monkeypatch, **figures)
    monkeypatch.setattr(os, "geteuid", lambda: user)
    assert check_disks([use(GIB)])[0].status == status


def test_a_file_in_a_folders_place_cannot_be_written():
    Path("file").touch()
    assert "cannot write" in check_disks([use(1, "file/state")])[0].message
