"""Claiming for a replica, by what it and its service have said of themselves."""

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
    )
