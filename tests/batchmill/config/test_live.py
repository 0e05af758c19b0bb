import pytest

from batchmill.config import OWNERS_FILE_VARIABLE, LiveConfig, ModelConfig, ServiceConfig, live


@pytest.fixture
def retention_with(tmp_path, monkeypatch):
    """Writes the file of a service that was started with an hour."""
    monkeypatch.setenv(OWNERS_FILE_VARIABLE, str(file := tmp_path / "config.yaml"))
    config = LiveConfig(ServiceConfig({"m": ModelConfig("m")}, retention="1h"))
    return lambda text: (file.write_text(text), config.retention_seconds())[1]


def test_retention_follows_the_file_unless_that_is_wrong_or_only_adds_owners(
    retention_with, monkeypatch
):
    monkeypatch.setattr(live, "UNDO_SECONDS", 0)
    for text, seconds in [
        ("owners: {}", 3600),
        ("retention: 2h", 7200),
        ("retention: 2", 7200),
        ("", 7200),
        ("owners: {}", 7200),
        ("retention: null", None),
        ("models: {}\nretention: 1m", 60),
        ("models: {}", None),
    ]:
        assert retention_with(text) == seconds, text


def test_a_router_that_starts_on_a_wrong_file_deletes_nothing(retention_with):
    assert retention_with("retention: 90d\nownres: {}") is None
    assert retention_with("retention: 1m") == 60


def test_a_shorter_retention_can_be_taken_back(retention_with, monkeypatch):
    seen = [retention_with(f"retention: {text}") for text in ("30m", "3m", "365m", "7m")]
    assert seen == [1800, 1800, 365 * 60, 365 * 60]
    monkeypatch.setattr(live, "UNDO_SECONDS", 0)
    assert retention_with("retention: 7m") == 7 * 60
