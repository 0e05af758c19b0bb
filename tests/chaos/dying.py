"""A command that is killed outright once Redis has run one of its scripts so many times."""

import os
import signal
import subprocess
import sys

from batchmill.cli import main
from batchmill.store import connection


def kill_after(script, calls, *words):
    """Fails if the command ends before that."""
    ended = subprocess.run(
        [sys.executable, __file__, script, *map(str, (calls, *words))],
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert ended.returncode == -signal.SIGKILL, ended


def doom(script, calls):
    run = connection.Connection.run

    async def counted(self, name, /, *payloads, **named):
        nonlocal calls
        reply = await run(self, name, *payloads, **named)
        calls -= name == script
        if not calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return reply

    connection.Connection.run = counted
    connection.MIGRATED_AT_ONCE = 2  # so that a little data takes many calls


if __name__ == "__main__":
    doom(sys.argv.pop(1), int(sys.argv.pop(1)))
    main()
