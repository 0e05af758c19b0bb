"""Running a service on this machine, with a private Ray and Redis."""

from .format_1_runs import job_name
from .gpus import VISIBLE_VARIABLE, Driver, Gpu, all_sleep, free_and_busy, memory_share, read_driver
from .launcher import asks_to_scale
from .private_redis import find_redis_server
from .run_state import RUN_CACHE, LastRun, RunQueue, RunState
from .service import local_service
