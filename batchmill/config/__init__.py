"""The service's config file, the queue's address, and logging."""

from .addresses import (
    KEY_VARIABLE,
    REDIS_VARIABLE,
    SOCKET_NAME,
    URL_VARIABLE,
    default_state_dir,
    is_http,
    is_loopback,
    queue_url,
    redis_url,
    socket_url,
)
from .durations import seconds_in
from .live import OWNERS_FILE_VARIABLE, LiveConfig
from .logs import configure_logging
from .model import (
    GPU_MEMORY_UTILIZATION,
    PARALLEL_SIZES,
    Delimiters,
    Endpoint,
    ModelConfig,
    Name,
    ProfileConfig,
)
from .owners import OwnerConfig
from .service import (
    ENDPOINT_KEY_VARIABLE,
    HttpConfig,
    ServiceConfig,
    converted,
    load_config,
    service_config,
)
