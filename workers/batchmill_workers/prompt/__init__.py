"""From a request to its plan: the prompt's token ids and the sampling settings."""

from .closed_sets import END, ClosedSet, closed_names
from .drafts import REJOINING_TOKENS, RowDraft
from .grammar import check_structure
from .history import call_id
from .plan import Plan, is_greedy_by_default, plan_for
from .planner import Planner
from .pooling import PoolingPlan
from .rendering import render, template_of
from .tokenizing import Tokenizing, alone
