"""Work outside a process's own memory: child processes, a pool of them, and scratch disk."""

from .child import ChildProcess, set_limits
from .pool import ProcessPool
from .scratch import ROWS_PER_INSERT, insert_rows, scratch_database, scratch_file
