"""Pure functions on text: tokens' spellings, markers, sanitizing and loops."""

from . import markers
from .markers import (
    CHANNEL,
    CONSTRAIN,
    END,
    MARKER,
    MESSAGE,
    RECIPIENT,
    START,
    closer_among,
    is_html,
    opens_answer,
)
from .repetition import is_looping
from .sanitizing import sanitize, settled_clean, without_control_codes
from .spelling import ESCAPE, PIECE, Spellings, map_strings, unescape
