"""Runs a command in the background and keeps track of every process that descends from it."""

import subprocess
from contextlib import suppress

import psutil

from tests.spine.support import json_lines, until


class Watched:
    def __init__(self, arguments, log, **options):
        self.log = log
        with log.open("w") as stderr:
            self.process = subprocess.Popen(
                list(map(str, arguments)), stderr=stderr, start_new_session=True, **options
            )
        self.family = {psutil.Process(self.process.pid)}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.alive():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def alive(self):
        found = []
        for process in list(self.family):
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        for process in found[:]:
            with suppress(psutil.NoSuchProcess):
                self.family.update(process.children(recursive=True))
        return found

    def event(self, name):
        """Wait for a log line. Every line on standard error must be JSON."""

        def logged():
            whole = self.log.read_text().rpartition("\n")[0]
            assert self.process.poll() is None, whole
            return next((line for line in json_lines(whole) if line["event"] == name), None)

        line = until(logged, seconds=400)
        self.alive()
        return line
