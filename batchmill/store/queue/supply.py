"""Claiming for a replica, by what it and its service have said of themselves."""

from collections.abc import Mapping

from batchmill.store.connection import Connection
from batchmill.store.fleet import ReplicaInfo, ServiceInfo, setup_marks
from batchmill.store.queue import leases


async def claim_for(
    connection: Connection, service: ServiceInfo, replica: ReplicaInfo, share: float | None
) -> leases.Claim:
    return await leases.claim(
        connection,
        [name for name, model in service.names.items() if model == replica.model],
        replica.id,
        replica.capacity,
        share,
        replica.full_load,
        replica.concurrency,
        setup_marks(service, replica.model, replica),
        keeps_contexts=bool(replica.cache_tokens),
    )


async def report_room(
    connection: Connection, replica: str, room: Mapping[str, int]
) -> list[tuple[str, int]]:
    """Say how many more of each owner's conversations fit. Returns those that have ended."""
    ends = (each.decode() for each in await connection.run("room", replica=replica, room=room))
    return [
        (batch, int(number))
        for batch, _, numbers in (each.partition(":") for each in ends)
        for number in numbers.split(",")
    ]
