"""A Redis of our own: on a private socket, with an append-only file, gone when we are."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis

from batchmill.config import SOCKET_NAME, socket_url
from batchmill.protocol import ServiceError
from batchmill_router.local.processes import end_session
from batchmill_router.local.state_dir import acquire

MAX_SOCKET_PATH = 100
RESTARTS_IN_A_ROW = 3
# Redis takes the shell's place, and a subshell stops it when our end of its input closes. The
# kernel closes that even if we are killed outright.
EXIT_WITH_STDIN = 'exec 3<&0; (read _ <&3; kill 0) & exec "$@"'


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
        if len(bytes(socket)) > MAX_SOCKET_PATH:
            scratch = tempfile.TemporaryDirectory(prefix="batchmill-", dir=short_temp_dir())
            real = Path(stack.enter_context(scratch)) / SOCKET_NAME
            socket.unlink(missing_ok=True)
            socket.symlink_to(real)
            stack.callback(socket.unlink, missing_ok=True)
            socket = real
        options = ["--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "600"]
        options += ["--appendonly", "yes", "--save", "", "--maxmemory-policy", "noeviction"]
        output = stack.enter_context(log.open("w"))

        def start() -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                ["sh", "-c", EXIT_WITH_STDIN, "sh", program, *options],
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[lock.fileno()],
                start_new_session=True,  # so that Ctrl-C leaves it up while replicas commit
            )

        server = _Server(start, socket)
        stack.callback(server.stop)
        if not server.answers():
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ServiceError(f"redis-server did not start: {last} (see {log})")
        threading.Thread(target=server.keep_up, daemon=True).start()
        yield socket_url(socket)


class _Server:
    def __init__(self, start: Callable[[], subprocess.Popen[bytes]], socket: Path) -> None:
        self._start = start
        self._socket = socket
        self._process = start()
        self._changing = threading.Lock()
        self._stopped = False

    def answers(self) -> bool:
        """Wait until it has loaded its data, or has exited."""
        with redis.Redis.from_url(socket_url(self._socket)) as client:
            while self._process.poll() is None:
                with suppress(redis.ConnectionError, redis.TimeoutError):
                    return bool(client.ping())
                time.sleep(0.02)
        return False

    def keep_up(self) -> None:
        """Start it again from its append-only file if it dies, unless that keeps failing."""
        failures = 0
        while failures < RESTARTS_IN_A_ROW:
            self._process.wait()
            with self._changing:
                if self._stopped:
                    return
                self._end()
                self._process = self._start()
            failures = 0 if self.answers() else failures + 1

    def stop(self) -> None:
        with self._changing:
            self._stopped = True
            self._end()

    def _end(self) -> None:
        self._process.terminate()
        self._process.wait()
        end_session(self._process.pid)  # the subshell, and any child that Redis forked
        assert self._process.stdin
        self._process.stdin.close()
