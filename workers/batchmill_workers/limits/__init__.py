"""Limits on the CPU time and the memory of a row's steps, and on work that makes no progress."""

from .budget import QUICK_SECONDS, Budget, NotQuick, OverBudget, in_a_hurry, quickly
from .child import Child
from .stalls import WHILE_WORKING, Stall
from .verdicts import Verdicts
