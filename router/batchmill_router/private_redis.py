"""A Redis of our own: on a private socket, with an append-only file, gone when we are."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

from batchmill.errors import ServiceError
from batchmill.settings import SOCKET_NAME, socket_url
from batchmill_router.state_dir import acquire

LONGEST_SOCKET_PATH = 100
# Redis takes the shell's place, and a subshell stops it when our end of its input closes. The
# kernel closes that even if we are killed outright.
TIED_TO_INPUT = 'exec 3<&0; (read _ <&3; kill $$) & exec "$@"'


def short_temp_dir() -> str:
    """A folder for scratch space that is shallow enough to hold Unix sockets."""
    usual = tempfile.gettempdir()
    return usual if len(usual) <= 12 else "/tmp"


def find_redis_server() -> str:
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    program = shutil.which("redis-server", path=folders)
    if program is None:
        raise ServiceError(
            "redis-server is not installed; get it with `apt install redis-server` or "
            "`conda install -c conda-forge redis-server`"
        )
    return program


@contextmanager
def private_redis(folder: Path) -> Iterator[str]:
    """Serve the data in `folder`, and yield the URL."""
    program, log = find_redis_server(), folder / "redis.log"
    with ExitStack() as stack:
        # Redis inherits this lock, so a new one waits until that of a killed run has gone.
        lock = stack.enter_context((folder / "redis.lock").open("w"))
        acquire(lock, folder, seconds=30)
        socket = folder / SOCKET_NAME
        if len(bytes(socket)) > LONGEST_SOCKET_PATH:
            scratch = tempfile.TemporaryDirectory(prefix="batchmill-", dir=short_temp_dir())
            real = Path(stack.enter_context(scratch)) / SOCKET_NAME
            socket.unlink(missing_ok=True)
            socket.symlink_to(real)
            stack.callback(socket.unlink, missing_ok=True)
            socket = real
        options = ["--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "600"]
        options += ["--appendonly", "yes", "--save", "", "--maxmemory-policy", "noeviction"]
        process = subprocess.Popen(
            ["sh", "-c", TIED_TO_INPUT, "sh", program, *options],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
            pass_fds=[lock.fileno()],
            start_new_session=True,  # so that Ctrl-C leaves it up while replicas commit
        )
        stack.callback(process.communicate, b"\n")
        _wait_for(process, socket, log)
        yield socket_url(socket)


def _wait_for(process: subprocess.Popen[bytes], socket: Path, log: Path) -> None:
    with redis.Redis.from_url(socket_url(socket)) as client:
        while process.poll() is None:
            with suppress(redis.ConnectionError, redis.TimeoutError):  # also while it loads
                client.ping()
                return
            time.sleep(0.02)
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    raise ServiceError(f"redis-server did not start: {last} (see {log})")
