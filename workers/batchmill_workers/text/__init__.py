"""Pure functions on text: tokens' spellings, markers, sanitizing and loops."""

from . import markers
from .markers import (
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    RECIPIENT,
    SHAPE,
    START,
    closer_among,
    is_html,
    opens_answer,
)
from .repetition import is_looping
from .sanitizing import sanitize, settled_clean, without_controls
from .spelling import ESCAPE, PIECE, Spellings, map_strings, unescape
