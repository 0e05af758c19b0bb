"""Each test fails when a release of Ray moves a name that Batchmill relies on."""

import inspect
import socket

import pytest
import ray
from ray._private import ray_constants, services
from ray._private.parameter import RayParams
from ray.serve._private import api, replica
from ray.serve.request_router import PendingRequest

from batchmill_router import ray_internals


def test_a_replicas_grpc_port_is_moved_to_loopback(monkeypatch):
    assert "add_port_to_grpc_server(" in inspect.getsource(replica.Replica)
    assert "[::]" in inspect.getsource(replica.Replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda server, address: address)
    ray_internals.confine_worker()
    assert replica.add_port_to_grpc_server(None, "[::]:0") == "127.0.0.1:0"


def test_ray_takes_a_folder_for_its_files():
    assert 'kwargs.pop("_temp_dir"' in inspect.getsource(ray.init)


def test_a_slow_start_is_allowed_for(monkeypatch):
    monkeypatch.setattr(RayParams, "__init__", RayParams.__init__)
    monkeypatch.setattr(api, "HTTP_PROXY_TIMEOUT", api.HTTP_PROXY_TIMEOUT)
    monkeypatch.setattr(services, "start_ray_process", lambda command, *_, **__: command)
    ray_internals.allow_slow_start(99)
    chosen = RayParams(metrics_export_port=None)
    assert len({getattr(chosen, name) for name in ray_internals.AGENT_PORTS} - {0, None}) == 4
    told = services.start_ray_process([], ray_constants.PROCESS_TYPE_RAYLET, fate_share=True)
    assert told == [f"--dashboard_agent_listen_port={chosen.dashboard_agent_listen_port}"]
    assert "timeout=HTTP_PROXY_TIMEOUT" in inspect.getsource(api.serve_start)


async def test_a_request_router_can_ask_for_a_back_off():
    assert PendingRequest([], {}, None).routing_context.should_backoff is False


def test_a_reserved_port_can_be_listened_on_and_is_not_free():
    address = ("127.0.0.1", ray_internals.reserved_port())
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    socket.create_server(address).close()
