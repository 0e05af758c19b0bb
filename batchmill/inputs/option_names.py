"""An option as its caller writes it, for the messages that advise one."""

import json
import shlex
from enum import Enum


class Interface(Enum):
    COMMAND = "command"
    PYTHON = "python"
    HTTP = "http"

    def option(self, name: str, value: str | bool | None = None) -> str:
        if self is Interface.COMMAND:
            flag = f"--{'un' * (value is False)}{name.replace('_', '-')}"
            return f"{flag} {shlex.quote(value)}" if isinstance(value, str) else flag
        if value is None:
            return f"`{name}`"
        return f"{name}={value!r}" if self is Interface.PYTHON else f'"{name}": {json.dumps(value)}'
