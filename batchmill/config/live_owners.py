"""The `owners` of a running service, which follow its config file."""

import os
from pathlib import Path

import structlog

from batchmill.config.owners import OwnerConfig
from batchmill.config.service import ServiceConfig, converted, read_yaml
from batchmill.protocol import InvalidInput

OWNERS_FILE_VARIABLE = "BATCHMILL_OWNERS_FILE"


class LiveOwners:
    """While the file is wrong or missing, the owners stay as they were."""

    def __init__(self, config: ServiceConfig) -> None:
        file = os.environ.get(OWNERS_FILE_VARIABLE)
        self._file = Path(file) if file else None
        self._config = config
        self._seen: bytes | str | None = None  # its content, or why that cannot be read

    def current(self) -> dict[str, OwnerConfig]:
        if self._file and (seen := _content(self._file)) != self._seen:
            self._seen, where = seen, str(self._file)
            try:
                document = converted(read_yaml(self._file), dict[str, object], where)
                models = {"models": self._config.models}  # they change only with a restart
                self._config = converted(document | models, ServiceConfig, where)
            except InvalidInput as error:
                structlog.get_logger().error("owners_unchanged", cause=str(error))
        return self._config.owners

    def is_admin(self, name: str) -> bool:
        """Unlike a quota, this never comes from `default`, which is also a key's usual name."""
        return self.current().get(name, OwnerConfig()).admin


def _content(file: Path) -> bytes | str:
    try:
        return file.read_bytes()
    except OSError as error:
        return str(error)
