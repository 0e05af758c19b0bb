"""Running a service on this machine, with a private Ray and Redis."""

from .gpus import VISIBLE_VARIABLE, Driver, Gpu, free_and_busy, memory_share, read_driver
from .identity import identity_of
from .service import local_service
