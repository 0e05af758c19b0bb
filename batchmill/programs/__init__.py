"""Row programs: a user's async function that makes several calls for each row.

All of it is built on `AsyncClient.open_batch`, and knows nothing of the queue.
"""

from .rows import ProgramRow, RowOutcome
