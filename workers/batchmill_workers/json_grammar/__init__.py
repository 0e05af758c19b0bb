"""A JSON schema as a grammar in xgrammar's EBNF, which bars no valid answer.

xgrammar's own reading of a schema is narrower than JSON Schema's: it anchors patterns, keeps
escapes out of bounded strings, and rounds numbers. What a grammar cannot say, or only at a great
cost for each token, is left open here, since the finished answer is checked against the schema.
"""

from .formats import has_format
from .numbers import spellings_of
from .patterns import python_pattern
from .references import objects_in, target_of
from .rules import MAX_WHITE_SPACE, BadSchema
from .values import grammar_of, without_bounds
