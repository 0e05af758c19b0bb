"""Limits on the CPU time and the memory of the steps whose cost a row chooses."""

from .budget import QUICK_SECONDS, Budget, NotQuick, OverBudget, in_a_hurry, quickly
from .child import Child
from .verdicts import Verdicts
