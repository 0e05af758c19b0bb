"""Each format of tool calls, and detecting which one a model has."""

from .bare_arguments import BARE_ARGUMENTS
from .calls import Block, Call, ToolFormat, WritesCalls, as_arguments, finite, repeats_a_key
from .detection import find_tool_format
from .json_calls import FORCED_CALLS, FORCED_START
