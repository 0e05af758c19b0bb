"""The children import this module, so it imports little."""

import asyncio
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import aclosing, closing
from pathlib import Path

import psutil
import pytest

from batchmill.processes import ChildProcess


def echo(link):
    while True:
        link.send(link.recv())


def describe(link):
    kinds = (resource.RLIMIT_FSIZE, resource.RLIMIT_CORE)
    link.send((dict(os.environ), Path.cwd(), [resource.getrlimit(kind) for kind in kinds]))


def count_and_stall(link):
    link.send(os.getpid())
    for number in range(link.recv()):
        print("not a message", flush=True)
        link.send(number)
    os.write(link.fileno(), b"\0\0\1\0 the start of a message")
    time.sleep(600)


def fork_and_stall(link):
    if os.fork() == 0:
        link.send(os.getpgrp())
    time.sleep(600)


def start_a_program(link):
    link.send(subprocess.Popen(["sleep", "600"]).pid)


def test_a_child_has_only_the_given_environment_and_its_folder_and_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    (folder := tmp_path / "own").mkdir()
    limits = {resource.RLIMIT_FSIZE: 10, resource.RLIMIT_CORE: 0}
    child = ChildProcess(describe, environment={"A": "b"}, cwd=str(folder), limits=limits)
    with closing(child):
        environment, cwd, held = child.link.recv()
    assert (environment["A"], "SECRET" in environment) == ("b", False)
    assert (cwd, held) == (folder, [(10, 10), (0, 0)])


def test_a_child_imports_nothing_from_its_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    (folder := tmp_path / "own").mkdir()
    (folder / "psutil.py").write_text("raise SystemExit")
    with closing(ChildProcess(describe, cwd=str(folder))) as child:
        assert child.link.recv()[1] == folder


async def test_a_message_can_be_larger_than_the_link_holds():
    async with aclosing(ChildProcess(echo)) as child:
        await child.send(large := os.urandom(8 << 20))
        assert await child.receive() == large


async def test_messages_come_in_order_and_one_that_stalls_halfway_can_be_timed_out():
    async with aclosing(ChildProcess(count_and_stall)) as child:
        pid = await child.receive()
        await child.send(500)
        assert [await child.receive() for _ in range(500)] == list(range(500))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(child.receive(), 0.1)
    assert child.link.closed
    assert not psutil.pid_exists(pid)


def test_killing_a_child_with_its_own_group_kills_its_forks():
    with closing(ChildProcess(fork_and_stall, own_group=True)) as child:
        assert child.link.recv() != os.getpgrp()
        child.kill()
        with pytest.raises(EOFError):  # only once neither holds the link
            child.link.recv()


async def test_a_childs_end_shows_while_a_program_that_it_started_goes_on():
    async with aclosing(ChildProcess(start_a_program)) as child:
        program = await child.receive()
        try:
            with pytest.raises(EOFError):
                await child.receive()
        finally:
            os.kill(program, signal.SIGKILL)


def test_a_child_ends_with_its_object():
    child = ChildProcess(count_and_stall)
    pid = child.link.recv()
    assert not child.has_ended()
    del child
    assert not psutil.pid_exists(pid)
