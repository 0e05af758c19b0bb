"""The batch lines of other providers, and ShareGPT's conversations, as requests."""

from .lines import ID_KEYS, WRAPPERS, translate, wrapper_in
from .responses import chat_body
