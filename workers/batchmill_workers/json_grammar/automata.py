"""Deterministic automata over characters, for the texts that a string may hold.

xgrammar works out beforehand which tokens each state allows. That takes a pass over the vocabulary
for each state, so their number is bounded. With choices left open instead, it would try tokens at
every step, a thousand times more slowly.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import TypeVar, cast

from msgspec import Struct

from batchmill_workers.json_grammar.patterns import ANY, ANY_TEXT, Branches, OneOf, Ranges, Tree

MAX_STATES = 300
_MAX_PLACES = 20_000

S = TypeVar("S", bound=Hashable)
_Reached = tuple[frozenset[int], bool]


class StringState(Struct, frozen=True):
    accepts: bool
    edges: list[tuple[Ranges, int]]


Automaton = list[StringState]  # it starts in the first, and is empty if it accepts nothing


class _TooManyPlaces(Exception):
    pass


def automaton_of(tree: Tree) -> Automaton | None:
    """Large counts are left open until it is small enough. None if it never is."""
    for largest_count in (MAX_STATES, 32, 8, 1):
        with suppress(_TooManyPlaces):
            if (automaton := _Places(tree, largest_count).automaton()) is not None:
                return automaton
    return None


def with_length(automaton: Automaton, least: int, most: int | None) -> Automaton | None:
    def step(state: tuple[int, int]) -> Iterable[tuple[Ranges, tuple[int, int]]]:
        at, count = state
        after = count + (most is not None or count < least)
        edges = automaton[at].edges if count != most else ()
        return [(ranges, (to, after)) for ranges, to in edges]

    return automaton and _explored(
        (0, 0), step, lambda state: automaton[state[0]].accepts and state[1] >= least
    )


def all_but(texts: list[str]) -> Automaton | None:
    def step(start: str | None) -> Iterable[tuple[Ranges, str | None]]:
        if start is None:
            return [(ANY, None)]
        nexts = sorted({t[len(start)] for t in texts if t.startswith(start) and t != start})
        gaps = pairwise([-1, *map(ord, nexts), ANY[0][1] + 1])
        others = tuple((low + 1, high - 1) for low, high in gaps if high - low > 1)
        return [(others, None), *((((ord(c), ord(c)),), start + c) for c in nexts)]

    return _explored(cast(str | None, ""), step, lambda start: start not in texts)


def _explored(
    start: S, step: Callable[[S], Iterable[tuple[Ranges, S]]], accepts: Callable[[S], bool]
) -> Automaton | None:
    """Without the states that lead nowhere, in which a model would have no token to write."""
    edges, waiting = {start: list(step(start))}, [start]
    for state in waiting:
        for _, to in edges[state]:
            if to not in edges:
                if len(edges) == MAX_STATES:
                    return None
                edges[to] = list(step(to))
                waiting.append(to)
    alive, count = set(filter(accepts, edges)), 0
    while count != (count := len(alive)):
        alive.update(s for s in reversed(edges) if any(to in alive for _, to in edges[s]))
    numbers = {state: n for n, state in enumerate(s for s in edges if s in alive)}
    return [
        StringState(accepts(s), [(ranges, numbers[to]) for ranges, to in edges[s] if to in alive])
        for s in numbers
    ]


class _Places:
    """The places in a pattern. Each reads a character, or leads on to others, or is an anchor."""

    def __init__(self, tree: Tree, largest_count: int) -> None:
        self._largest_count = largest_count
        self._places: list[tuple[Ranges | str | None, list[int]]] = [(None, [])]  # 0 is the end
        self._anything = -1  # the place from which every text matches
        self._first = self._add(tree, 0)

    def automaton(self) -> Automaton | None:
        return _explored(self._reached([self._first], at_start=True), self._step, lambda s: s[1])

    def _place(self, reads: Ranges | str | None, nexts: list[int]) -> int:
        if len(self._places) == _MAX_PLACES:
            raise _TooManyPlaces
        self._places.append((reads, nexts))
        return len(self._places) - 1

    def _add(self, tree: Tree, then: int) -> int:
        if isinstance(tree, str | OneOf):
            return self._place(tree if isinstance(tree, str) else tree.ranges, [then])
        if isinstance(tree, Branches):
            starts = []
            for branch in tree.each:
                starts.append(then)
                for part in reversed(branch):
                    starts[-1] = self._add(part, starts[-1])
            return self._place(None, starts)
        start, least = then, min(tree.least, self._largest_count)
        if tree.most is None or tree.most > self._largest_count:
            start = self._place(None, nexts := [then])
            nexts.append(self._add(tree.part, start))
            if tree is ANY_TEXT and then == 0:
                self._anything = nexts[-1]
        else:
            for _ in range(tree.most - least):
                start = self._place(None, [then, self._add(tree.part, start)])
        for _ in range(least):
            start = self._add(tree.part, start)
        return start

    def _reached(self, starts: list[int], at_start: bool = False) -> _Reached:
        """The places that can read the next character, and whether the text can end here."""
        waiting = [(place, False) for place in starts]
        seen, reading = set(waiting), set[int]()
        for place, has_ended in waiting:
            reads, nexts = self._places[place]
            if isinstance(reads, tuple):
                reading.update(() if has_ended else [place])
            elif reads != "start" or at_start:
                new = {(each, has_ended or reads == "end") for each in nexts} - seen
                seen |= new
                waiting += new
        kept = {self._anything} if self._anything in reading else reading
        return frozenset(kept), not seen.isdisjoint([(0, False), (0, True)])

    def _step(self, state: _Reached) -> Iterable[tuple[Ranges, _Reached]]:
        # Where a place's ranges start or end.
        toggled: defaultdict[int, set[int]] = defaultdict(set)
        for place in state[0]:
            ranges = self._places[place][0]
            assert isinstance(ranges, tuple)
            for first, last in ranges:
                toggled[first].add(place)
                toggled[last + 1].add(place)
        by_places: defaultdict[frozenset[int], list[tuple[int, int]]] = defaultdict(list)
        open_places = frozenset[int]()
        for first, end in pairwise(sorted(toggled)):
            if open_places := open_places ^ toggled[first]:
                by_places[open_places].append((first, end - 1))
        by_state: defaultdict[_Reached, list[tuple[int, int]]] = defaultdict(list)
        for places, runs in by_places.items():
            by_state[self._reached([self._places[place][1][0] for place in places])] += runs
        return [(tuple(sorted(runs)), to) for to, runs in by_state.items()]
