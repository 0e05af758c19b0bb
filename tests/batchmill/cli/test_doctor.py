import subprocess
import sys
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from tests.support.machine import GIB, h100, with_disks, with_gpus
from tests.support.processes import free_port
from tests.support.queue import MODEL, json_lines

LIGHT_CLIENT = """
import sys
sys.modules |= dict.fromkeys(["ray", "vllm", "torch", "psutil", "huggingface_hub"])
from batchmill.cli import main
main()
"""


@pytest.fixture
def doctor(cli, monkeypatch, tmp_path):
    """The exit status, and what is not in order."""

    def run(*arguments):
        with capture_logs():
            done = cli("doctor", "--json", *arguments)
        found = json_lines(done.stdout)
        bad = [line for line in found if line["status"] in ("warning", "failed")]
        assert all(line["remedy"] for line in bad)
        return done.exit_code, {(line["check"], line["status"]) for line in bad}

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with_disks(monkeypatch, 50 * GIB)
    return run


def test_this_machine_is_sound_and_is_left_as_it_was(doctor):
    assert doctor() == (0, set())
    assert list(Path().iterdir()) == []


def test_a_missing_compiler_fails_on_a_gpu(doctor, monkeypatch):
    with_gpus(monkeypatch, h100(0))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    monkeypatch.delenv("CC", raising=False)
    status, bad = doctor()
    assert status == 3
    assert ("compiler", "failed") in bad


def test_a_busy_gpu_is_a_warning_until_none_is_free(doctor, monkeypatch):
    with_gpus(monkeypatch, h100(0), h100(1, 10))
    status, bad = doctor()
    assert (status, ("gpu", "warning") in bad) == (0, True)
    with_gpus(monkeypatch, h100(1, 10))
    status, bad = doctor()
    assert (status, ("gpu", "failed") in bad) == (3, True)


def test_a_full_disk_fails_with_its_remedy_beneath(doctor, cli, monkeypatch):
    with_disks(monkeypatch, 0)
    assert doctor() == (3, {("disk", "failed")})
    lines = cli("doctor").stdout.splitlines()
    at = next(n for n, line in enumerate(lines) if line.startswith("failed   disk      only 0 MiB"))
    assert "-> free some space" in lines[at + 1]


def test_a_model_that_cannot_be_had_is_not_loaded(doctor):
    assert doctor("--model", "./absent") == (3, {("model", "failed")})


def test_the_option_wins_over_the_configs_queue_and_a_dead_socket_is_no_queue(doctor, url):
    Path("batchmill").mkdir()
    Path("batchmill/redis.sock").touch()
    assert doctor() == (0, set())
    down = f"redis://127.0.0.1:{free_port()}"
    Path("config.yaml").write_text(f"{{redis: '{down}', models: {{m: {{source: ./absent}}}}}}")
    assert ("redis", "failed") in doctor("--config", "config.yaml")[1]
    assert ("redis", "failed") not in doctor("--config", "config.yaml", "--redis", url)[1]


@pytest.mark.slow
def test_a_config_is_checked_down_to_its_engine_arguments_with_no_load(doctor, cli):
    Path("config.yaml").write_text(f"models: {{m: {{source: {MODEL}}}}}")
    assert doctor("--config", "config.yaml") == (0, set())
    said = cli("doctor", "--config", "config.yaml", "--engine-args", '{"max_model_length": 9}')
    assert "-> did you mean `max_model_len`?" in said.stdout


def test_engine_arguments_need_a_model(cli):
    assert cli("doctor", "--engine-args", "{}").exit_code == 2


@pytest.mark.slow
def test_the_light_client_checks_its_queue_and_cannot_load(url):
    def run(*arguments):
        program = [sys.executable, "-c", LIGHT_CLIENT, "doctor", "--json", "--redis", url]
        done = subprocess.run([*program, *arguments], capture_output=True, text=True)
        return done.returncode, {line["check"]: line["status"] for line in json_lines(done.stdout)}

    status, found = run()
    assert (status, found["install"], found["redis"]) == (0, "ok", "ok")
    status, found = run("--model", MODEL)
    assert (status, found["load"]) == (3, "failed")
