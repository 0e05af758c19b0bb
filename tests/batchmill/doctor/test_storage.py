from pathlib import Path

from fsspec.implementations.memory import MemoryFileSystem

from batchmill.doctor.storage import check_storage
from tests.support.machine import statuses, with_disks


async def test_a_storage_that_is_yet_to_be_made_is_left_unmade(tmp_path):
    assert (await check_storage("new/storage", is_new=True))[0].status == "ok"
    assert list(tmp_path.iterdir()) == []


async def test_a_storage_needs_the_right_to_delete(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("Access Denied")

    assert statuses(await check_storage("memory://bucket", is_new=False)) == [("storage", "ok")]
    monkeypatch.setattr(MemoryFileSystem, "rm", refuse)
    (finding,) = await check_storage("memory://bucket", is_new=False)
    assert finding.status == "failed"
    assert "Access Denied" in finding.message


async def test_a_storage_on_a_full_disk_fails(monkeypatch):
    with_disks(monkeypatch, 0)
    assert statuses(await check_storage(str(Path.cwd()), is_new=False)) == [("disk", "failed")]
