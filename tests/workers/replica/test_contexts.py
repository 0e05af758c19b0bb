import random
from collections import OrderedDict, deque

import pytest

from batchmill_workers.replica.contexts import ANY_NUMBER, IDLE_SECONDS, Contexts

CACHE = 64_000


def text(seed, tokens):
    return random.Random(seed).choices(range(50_000), k=tokens)


class Replica:
    """Calls run in rounds, against a cache that evicts as vLLM's does."""

    def __init__(self, cache=CACHE):
        self.contexts, self.size = Contexts(cache, 32_768), cache // 32
        self.cache, self.computed, self.now, self.most = OrderedDict(), 0, 0.0, 0

    def arrive(self, number, prompt, owner="ann", begun=False, weight=1, level=0):
        tenant = self.contexts.tenant(owner, weight, level, self.now)
        return self.contexts.arrive(tenant, (owner, number), begun, prompt, owner)

    def compute(self, turn):
        known = next(
            (n for n, b in enumerate(turn.blocks) if b not in self.cache), len(turn.blocks)
        )
        self.computed += len(turn.blocks) - known
        for block in reversed(turn.blocks):
            self.cache[block] = None
            self.cache.move_to_end(block)
        while len(self.cache) > self.size:
            self.cache.popitem(last=False)

    def run(self, lengths, shared=()):
        """Each conversation has the lengths of its prompts. Gives the work, in times the least."""
        texts = [[*shared, *text(n, its[-1])] for n, its in enumerate(lengths)]
        left = [deque(len(shared) + length for length in its) for its in lengths]
        due, running = list(range(len(lengths))), []
        while any(left):
            for n in due:
                begun = len(left[n]) < len(lengths[n])
                turn, may_run = self.arrive(n, texts[n][: left[n][0]], begun=begun)
                running += [turn] * may_run
            running += self.contexts.admit()
            assert running
            self.most, due = max(self.most, len(running)), []
            for turn in running:
                self.compute(turn)
                self.contexts.leave(turn, 1, self.now)
                left[n := turn.context.key[1]].popleft()
                due += [n] * bool(left[n])
            self.contexts.end([t.context.key for t in running if not left[t.context.key[1]]], 0)
            running = []
        self.contexts.end([], 2)
        assert not self.contexts
        return self.computed / (len(shared) // 32 + sum(its[-1] // 32 for its in lengths))


def turns(first, more, count):
    return [first + more * turn for turn in range(count)]


@pytest.mark.parametrize(("first", "more", "count"), [(340, 110, 6), (680, 220, 6), (680, 220, 12)])
def test_no_history_is_computed_twice_and_most_of_the_cache_is_used(first, more, count):
    replica = Replica()
    assert replica.run([turns(first, more, count)] * 200) < 1.02
    assert replica.most > 0.8 * CACHE / (first + more * (count - 1))


def test_conversations_that_outgrow_all_expectation_lose_little():
    assert Replica().run([turns(200, 300, 30)] * 60) < 1.35


def test_conversations_of_very_different_lengths_lose_little():
    draw = random.Random(0)
    lengths = [turns(500, 250, min(1 + int(draw.expovariate(1 / 8)), 60)) for _ in range(400)]
    assert Replica().run(lengths) < 1.2


def test_a_shared_prefix_is_counted_once():
    replica = Replica()
    assert replica.run([turns(100, 100, 4)] * 600, shared=text("system", 4000)) < 1.02
    assert replica.most > 100


def test_rows_of_one_call_are_soon_not_held_back():
    replica = Replica()
    replica.run([[600]] * 100)
    assert all(replica.arrive(n, text(n, 600))[1] for n in range(100, 400))
    assert replica.contexts.room() == {"ann": ANY_NUMBER}


def fill(replica, owner, **whose):
    for n in range(100):
        replica.arrive(n, text(n, 500), owner, **whose)
    return replica.contexts.admit()


def test_a_row_that_waits_long_on_a_tool_gives_up_its_room_and_then_goes_first():
    replica = Replica()
    first, *others = fill(replica, "ann")
    assert replica.contexts.room()["ann"] < 0
    replica.contexts.leave(first, 20, 0)
    replica.contexts.end([], IDLE_SECONDS / 2)
    assert replica.contexts.admit() == []
    replica.contexts.end([], IDLE_SECONDS + 1)
    assert replica.contexts.admit()[0].context.key[1] == len(others) + 1

    back, may_run = replica.arrive(0, text(0, 520), begun=True)
    replica.contexts.leave(others[0], 20, 0)
    replica.contexts.end([others[0].context.key], 0)
    assert (may_run, replica.contexts.admit()[0]) == (False, back)


def test_an_owner_gets_its_share_of_the_room_whatever_another_holds():
    replica = Replica()
    everything = len(fill(replica, "ann"))
    assert len(fill(replica, "eve", level=-1)) == 0
    assert len(fill(replica, "bob", weight=3)) == pytest.approx(everything * 3 / 4, abs=1)


def test_a_conversation_that_is_larger_than_the_cache_still_runs():
    assert Replica(1000).run([turns(1200, 100, 3)] * 3) < 3
