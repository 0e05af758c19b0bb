"""The service's config file, the queue's address, and logging."""

from .durations import seconds_in
from .logs import configure_logging
from .model import PARALLEL_SIZES, Delimiters, ModelConfig, Name, ProfileConfig
from .service import (
    REDIS_VARIABLE,
    SOCKET_NAME,
    HttpConfig,
    ServiceConfig,
    converted,
    default_state_dir,
    load_config,
    redis_url,
    service_config,
    socket_url,
)
