"""From generated text to a message, a finish reason and flags."""

from .message import Finished, finish, finishing_budget
from .partial import Settled, settled
from .schemas import Schema, check_schema, check_schemas
