"""One row's way through a model, from its plan to its completion."""

from .completion import OtherTokenizer, finished_again, message_of
from .live import LiveAnswer
from .responder import Responder
