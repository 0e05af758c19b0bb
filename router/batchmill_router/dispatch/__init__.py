"""The router: it claims parcels, sends them to replicas, and exports the metrics."""

from . import metrics
from .dispatcher import Dispatcher
from .leading import while_leading
