"""All that starting a service on this machine takes from the router's package.

The light client lacks what that needs, so import this only after `require_servers`.
"""

from batchmill_router.api import check_exposure
from batchmill_router.doctor import (
    check_machine,
    check_models,
    check_redis_server,
    quick_checks,
    run_trial,
)
from batchmill_router.local import RUN_CACHE, LastRun, RunQueue, RunState, job_name, local_service
