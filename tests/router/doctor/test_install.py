import pytest

from batchmill_router.doctor import install
from batchmill_router.doctor.install import TorchBuild, judge_install


@pytest.mark.parametrize(
    ("torch", "on_cpu", "libnuma", "status"),
    [
        (TorchBuild("2", None, False), True, True, "ok"),
        (TorchBuild("2", None, False), True, False, "failed"),
        (TorchBuild("2", None, False), False, True, "failed"),
        (TorchBuild("2", "13.0", False), False, False, "ok"),
        (TorchBuild("2", None, True), False, False, "ok"),
    ],
)
def test_the_builds_must_go_together(torch, on_cpu, libnuma, status):
    assert judge_install(torch, on_cpu, libnuma).status == status


def test_redis_server_may_be_missing_where_a_queue_is_named(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    assert install.check_redis_server(is_needed=False).status == "warning"
    finding = install.check_redis_server(is_needed=True)
    assert finding.status == "failed"
    assert "apt install redis-server" in finding.remedy
