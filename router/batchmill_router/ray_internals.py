"""Every use of a name that Ray keeps private. Each has a test of its own."""

import socket
from typing import Any

WORKER_HOOK = f"{__name__}.confine_worker"
AGENT_PORTS = (
    "dashboard_agent_listen_port",
    "metrics_agent_port",
    "metrics_export_port",
    "runtime_env_agent_port",
)


def init_ray(scratch: str, **options: Any) -> None:
    """Start a Ray that keeps its files and sockets in `scratch`."""
    import ray

    ray.init(address="local", _temp_dir=scratch, **options)


def reserved_port() -> int:
    """A server can listen there, but while this process lives, nobody is given it as a free one."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port: int = holder.getsockname()[1]
    holder.detach()
    return port


def allow_slow_start(seconds: float) -> None:
    """Lift the two deadlines that have no setting.

    A raylet gives its agents 15 s to say which ports they chose, unless it is told the ports.
    """
    from ray._private import services
    from ray._private.parameter import RayParams
    from ray.serve._private import api

    ports = {name: reserved_port() for name in AGENT_PORTS}
    initialize, start_process = RayParams.__init__, services.start_ray_process

    def with_ports(self: RayParams, **given: Any) -> None:
        initialize(self, **given | ports)

    def with_last_port(command: list[str], process_type: str, **given: Any) -> Any:
        name = "dashboard_agent_listen_port"  # Ray tells the raylet only the other three
        more = [f"--{name}={ports[name]}"] if process_type == "raylet" else []
        return start_process([*command, *more], process_type, **given)

    RayParams.__init__, services.start_ray_process = with_ports, with_last_port
    api.HTTP_PROXY_TIMEOUT = seconds


def confine_worker() -> None:
    """Each Serve replica opens a gRPC port on every interface, and has no setting against it."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server

    def add_loopback_port(server: Any, address: str) -> Any:
        return add_port(server, address.replace("[::]", "127.0.0.1"))

    replica.add_port_to_grpc_server = add_loopback_port


def nvml_bindings() -> Any:
    """The copy of NVIDIA's `pynvml` with which Ray counts GPUs. Both extras have it."""
    from ray._private.thirdparty import pynvml

    return pynvml
