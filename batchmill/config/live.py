"""The `owners` and `retention` of a running service, which follow its config file."""

import math
import os
import time
from pathlib import Path

import structlog

from batchmill.config.durations import seconds_in
from batchmill.config.owners import OwnerConfig
from batchmill.config.service import ServiceConfig, converted, read_yaml
from batchmill.protocol import InvalidInput

OWNERS_FILE_VARIABLE = "BATCHMILL_OWNERS_FILE"
UNDO_SECONDS = 300  # in which to take back a shorter retention, before it deletes anything


class LiveConfig:
    """While the file is wrong or missing, both stay as they were."""

    def __init__(self, config: ServiceConfig) -> None:
        file = os.environ.get(OWNERS_FILE_VARIABLE)
        self._file = Path(file) if file else None
        self._config = config
        self._seen: bytes | str | None = None  # its content, or why that cannot be read
        # Until the file has been read, nobody knows how far it has been raised since the start.
        self._retention = None if self._file else _retention_of(config)
        self._changed_at = 0.0

    def owners(self) -> dict[str, OwnerConfig]:
        return self._current().owners

    def retention_seconds(self) -> float | None:
        wanted = _retention_of(self._current())
        if self._retention is None:
            return None
        if wanted > self._retention or time.monotonic() >= self._changed_at + UNDO_SECONDS:
            self._retention = wanted
        return None if self._retention == math.inf else self._retention

    def is_admin(self, name: str) -> bool:
        """Unlike a quota, this never comes from `default`, which is also a key's usual name."""
        return self.owners().get(name, OwnerConfig()).admin

    def _current(self) -> ServiceConfig:
        if self._file and (seen := _content(self._file)) != self._seen:
            self._seen, where = seen, str(self._file)
            try:
                document = converted(read_yaml(self._file), dict[str, object], where)
                if "models" not in document:  # it only adds to a config that is elsewhere
                    document.setdefault("retention", self._config.retention)
                document["models"] = self._config.models  # they change only with a restart
                self._adopt(converted(document, ServiceConfig, where))
            except InvalidInput as error:
                structlog.get_logger().error("owners_unchanged", cause=str(error))
        return self._config

    def _adopt(self, config: ServiceConfig) -> None:
        if self._retention is None:
            self._retention = _retention_of(config)
        elif config.retention != self._config.retention:
            self._changed_at = time.monotonic()
            structlog.get_logger().warning("retention_changed", retention=config.retention)
        self._config = config


def _retention_of(config: ServiceConfig) -> float:
    return seconds_in(config.retention) if config.retention else math.inf


def _content(file: Path) -> bytes | str:
    try:
        return file.read_bytes()
    except OSError as error:
        return str(error)
