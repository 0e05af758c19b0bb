"""From a request to its plan: the prompt's token ids and the sampling settings."""

from .drafts import REJOINING_TOKENS, RowDraft
from .history import call_id
from .plan import Plan, plan_for
from .rendering import render
