import pytest

from batchmill.doctor.queue import check_queue, judge_settings
from batchmill.store.storage import choose_storage
from tests.support.machine import statuses
from tests.support.processes import free_port

SAFE = {"aof_enabled": 1, "maxmemory_policy": "noeviction", "used_memory": 95, "maxmemory": 0}


@pytest.mark.parametrize(
    ("changes", "status", "remedy"),
    [
        ({}, "ok", ""),
        ({"aof_enabled": 0}, "warning", "appendonly yes"),
        ({"maxmemory_policy": "allkeys-lru"}, "warning", "noeviction"),
        ({"maxmemory": 100}, "warning", "maxmemory"),
        ({"maxmemory": 90}, "failed", "maxmemory"),
        ({"maxmemory": 90, "mem_not_counted_for_evict": 50}, "ok", ""),
    ],
)
def test_each_bad_setting_has_its_remedy(changes, status, remedy):
    (finding,) = judge_settings(SAFE | changes)
    assert finding.status == status
    assert remedy in (finding.remedy or "")


async def test_checking_a_queue_writes_nothing_to_it(url, raw, tmp_path):
    findings = await check_queue(url, str(tmp_path / "new"))
    assert statuses(findings)[:3] == [("redis", "ok"), ("redis", "ok"), ("storage", "ok")]
    assert raw.keys() == []


async def test_a_queue_that_is_down_fails_without_showing_its_password():
    (finding,) = await check_queue(f"redis://:hunter2@127.0.0.1:{free_port()}", None)
    assert finding.status == "failed"
    assert finding.remedy
    assert "hunter2" not in str(finding)


async def test_a_user_who_may_not_read_the_settings_gets_a_warning(url, raw):
    raw.execute_command("ACL", "SETUSER", "blind", "on", ">pw", "~*", "&*", "+@all", "-info")
    try:
        findings = await check_queue(url.replace("://", "://blind:pw@"), None)
    finally:
        raw.acl_deluser("blind")
    assert statuses(findings) == [("redis", "ok"), ("redis", "warning")]


async def test_the_queues_own_storage_must_be_mounted_here(url, connection, tmp_path):
    await choose_storage(connection, str(tmp_path / "mount"))
    assert ("storage", "ok") in statuses(await check_queue(url, None))
    (tmp_path / "mount").rmdir()
    *_, finding = await check_queue(url, None)
    assert (finding.status, finding.remedy) == ("failed", "mount it here, at the same path")
    assert not (tmp_path / "mount").exists()
