"""Running a service on this machine, with a private Ray and Redis."""

from .gpus import VISIBLE_VARIABLE, Driver, Gpu, all_sleep, free_and_busy, memory_share, read_driver
from .identity import identity_of
from .launcher import asks_to_scale
from .private_redis import find_redis_server
from .service import local_service
