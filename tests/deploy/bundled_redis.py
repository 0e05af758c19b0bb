"""The bundled Redis, started on this machine as its StatefulSet says."""

import re
from contextlib import contextmanager, suppress

import redis

from tests.deploy.kubernetes import running
from tests.deploy.support import container, environment, redises
from tests.support.processes import free_port, program
from tests.support.queue import until


@contextmanager
def bundled_redis(objects, secrets, folder):
    """Yields the URL that the Ray pods are given, with the address replaced."""
    server = container(redises(objects)["redis"])
    variables, port = environment(server, secrets), free_port()
    arguments = [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], a) for a in server["args"]]
    command = [program(*server["command"]), *arguments, "--bind", "127.0.0.1", "--port", str(port)]
    url = secrets["mill-batchmill-redis", "url"].replace(
        "@mill-batchmill-redis.default.svc:6379/", f"@127.0.0.1:{port}/"
    )
    assert f"@127.0.0.1:{port}/" in url
    log = folder / "redis.log"
    with running(command, log) as process, redis.Redis.from_url(url) as client:

        def answers():
            assert process.poll() is None, log.read_text()
            with suppress(redis.ConnectionError):
                return client.ping()

        until(answers)
        yield url
