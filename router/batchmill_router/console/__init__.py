"""The console: its pages, which use only the public HTTP API, and a viewer for an output file."""

from .origins import is_from_elsewhere, may_be_rebound, names_loopback
from .output_index import OutputIndex
from .pages import page_routes
from .viewer import VIEWED, viewer_app
