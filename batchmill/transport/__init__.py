"""How a client reaches a queue: through its Redis and storage, or through a service's URL."""

from . import wire
from .answers import Piece
from .call_exchange import CallExchange
from .choice import Transport, transport_for
from .over_redis import RedisTransport
