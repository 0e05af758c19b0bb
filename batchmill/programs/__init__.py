"""Row programs: a user's async function that makes several calls for each row.

All of it is built on `AsyncClient.open_batch`, and knows nothing of the queue.
"""

from .llm import LLM, MAX_TURNS_FLAG
from .public import BatchCalls
from .rows import ProgramRow, RowOutcome
from .running import Program, check_program, run_program
from .tools import TOOL_ERROR_FLAG
