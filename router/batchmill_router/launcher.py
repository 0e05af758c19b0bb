"""Starts a service on this machine, in a child process, and stops it again.

The child holds Ray, so that Ray's environment, signal handlers and chatter stay out of the
caller, which may be a notebook.
"""

import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from batchmill.errors import ServiceError
from batchmill.settings import ServiceConfig
from batchmill_router.private_redis import short_temp_dir
from batchmill_router.processes import end_session
from batchmill_workers.source import locate

STOP_SECONDS = 30


class Orders(Struct, frozen=True):
    """What the child is to run. It goes by pipe, as the Redis URL can hold a password."""

    config: ServiceConfig
    redis: str
    scratch: str
    home: str
    engine: str | None
    gpus: int | None


class Report(Struct, frozen=True):
    """What the child says back."""

    doing: str = ""
    ready: bool = False
    failure: str = ""


def private_ray_environment(home: Path) -> dict[str, str]:
    """Variables under which a Ray head listens on loopback only and calls nobody."""
    # Without this file in HOME, Ray asks cloud metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "TMPDIR": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_DEDUP_LOGS": "0",
        "RAY_COLOR_PREFIX": "0",
    }


class LocalService:
    """A context manager that returns at once; the model loads in the background.

    `engine` and `gpus` let tests swap in another engine factory and logical GPUs.
    """

    def __init__(
        self,
        config: ServiceConfig,
        redis: str,
        folder: Path,
        *,
        engine: str | None = None,
        gpus: int | None = None,
    ) -> None:
        for model in config.models.values():  # a wrong name should not cost the start of Ray
            locate(model.source, model.engine.get("revision"))
        self.log = folder / "service.log"
        self._latest = Report("starting Ray")
        self._orders = Orders(config, redis, "", str(Path.home()), engine, gpus)
        self._settled = threading.Event()

    def __enter__(self) -> Self:
        self._scratch = tempfile.mkdtemp(prefix="bm-", dir=short_temp_dir())
        with self.log.open("ab") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "batchmill_router.host"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                env=os.environ | private_ray_environment(Path(self._scratch)),
                start_new_session=True,
            )
        threading.Thread(target=self._listen, daemon=True).start()
        self._tell(
            msgspec.json.encode(msgspec.structs.replace(self._orders, scratch=self._scratch))
        )
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._tell(b"stop")
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(STOP_SECONDS)
        finally:  # a second Ctrl-C skips the wait, not this
            end_session(self._child.pid)
            self._child.wait()
            assert self._child.stdin
            self._child.stdin.close()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def check(self) -> None:
        if self._latest.failure:
            raise ServiceError(self._latest.failure)

    def doing(self) -> str:
        """What the start is busy with, or nothing once it is over. Raises if it has failed."""
        self.check()
        return self._latest.doing

    def wait_until_ready(self, timeout: float | None = None) -> bool:
        self._settled.wait(timeout)
        self.check()
        return self._latest.ready

    def _tell(self, line: bytes) -> None:
        assert self._child.stdin
        with suppress(BrokenPipeError):  # `_listen` reports a child that has gone
            self._child.stdin.write(line + b"\n")

    def _listen(self) -> None:
        assert self._child.stdout
        failure = "the service stopped unexpectedly"
        with self._child.stdout as reports:
            for line in reports:
                report = msgspec.json.decode(line, type=Report)
                if report.failure:
                    failure = report.failure
                    break
                self._latest = report
                if report.ready:
                    self._settled.set()
        self._latest = Report(failure=f"{failure} (log: {self.log})")
        self._settled.set()
