from tests.spine.conftest import client, connection, raw, redis_server, rig, url  # noqa: F401
