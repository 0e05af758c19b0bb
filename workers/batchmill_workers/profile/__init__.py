"""What ends a model's turn and marks its parts, derived from its files."""

from .delimiters import DelimiterFinder
from .identity import UNKNOWN_CONTEXT, adapter_identity, contents_of, identity_in, identity_of
from .model_files import ModelFiles, is_for_pooling, read_json, read_text
from .pooling import Module, PoolingProfile, modules_of, read_pooling, why_wrong_vectors
from .probe import (
    ARGUMENTS,
    COUNT_KEY,
    FUNCTION,
    KEY,
    QUESTION,
    TOOLS,
    VALUE,
    CallSamples,
    Dialect,
    IdStyle,
    Probe,
)
from .profile import THINK, DelimiterPair, Profile, derive_profile
from .source import locate, locate_for, revision_of, token_of
from .template import (
    IMAGE,
    THOUGHT_KEYS,
    ChatTemplate,
    JinjaTemplate,
    TemplateRefused,
    Turn,
    in_parts,
)
from .turn import (
    Span,
    asks_for,
    find_stop,
    opens_reasoning,
    settled_spans,
    spans_of,
    split,
    stop_may_start,
)
from .weights import Weights, check_room_for, format_arguments, read_weights
