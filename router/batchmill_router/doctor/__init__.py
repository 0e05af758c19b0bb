"""Whether this machine can run a model. `read_*` gathers facts, and the pure `judge_*` decides."""

from .checks import check_machine, check_models, quick_checks
from .install import check_redis_server
from .trial import run_trial
