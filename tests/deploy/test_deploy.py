"""The files in deploy/, as far as they can be checked without a container engine."""

import json
import os
import subprocess
from pathlib import Path

import msgspec
import pytest
import typer.main

from batchmill.cli import app
from batchmill.config.service import load_config
from tests.deploy.kubernetes import read_yaml
from tests.support.processes import program
from tests.support.queue import ROOT


def compose(**variables):
    arguments = ["-f", ROOT / "deploy/compose.yaml", "config", "--format", "json"]
    return subprocess.run(
        [program("docker-compose"), *arguments],
        env={"PATH": os.defpath, "HOME": os.devnull} | variables,
        capture_output=True,
        text=True,
    )


def test_compose_runs_serve_with_a_valid_config_and_publishes_on_loopback():
    done = compose(BATCHMILL_API_KEYS="me:secret")
    assert done.returncode == 0, done.stderr
    project = json.loads(done.stdout)
    service = project["services"]["batchmill"]
    assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
    assert load_config(Path(project["configs"]["batchmill"]["file"])).models

    name, *arguments = service["command"]
    command = typer.main.get_command(app).commands[name]
    options, unknown, _ = command.make_parser(typer.Context(command)).parse_args(arguments)
    assert unknown == []
    assert options["config"] == service["configs"][0]["target"]
    (published,) = service["ports"]
    assert (published["host_ip"], published["target"]) == ("127.0.0.1", int(options["port"]))


def test_compose_asks_for_a_key():
    done = compose()
    assert done.returncode != 0
    assert "NAME:SECRET" in done.stderr


@pytest.mark.slow
def test_the_config_for_an_existing_cluster_is_valid():
    from ray.serve.schema import ServeDeploySchema

    from batchmill_router.cluster import Arguments

    document = ServeDeploySchema.model_validate(read_yaml(ROOT / "deploy/serve.yaml"))
    (application,) = document.applications
    assert application.runtime_env == {"env_vars": {"RAY_worker_niceness": "0"}}
    given = msgspec.convert(application.args, Arguments)
    assert given.config.http.port == document.http_options.port
