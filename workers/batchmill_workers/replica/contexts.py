"""Which conversations a replica runs at once, so that each one's next call finds its prefix cached.

vLLM evicts the blocks that were used longest ago. Once the conversations that take turns outgrow
its cache, those are always the next to be needed, and every history is computed again in each turn.
So a conversation begins only if it fits beside the others at the size that they are expected to
reach. If they outgrow that, the youngest wait, and the rest keep their prefixes. This does no I/O.
"""

from array import array
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress

from msgspec import Struct, field

BLOCK_TOKENS = 32
FILL = 0.9  # of the cache. The rest is for what is written before an overflow is noticed.
# About what it costs to compute a whole cache again, on a large GPU. A conversation that stays
# away for longer, as for a slow tool, would hold up others for more than its prefix is worth.
IDLE_SECONDS = 5.0
# Until some have ended, a conversation is expected to grow by so many times its first prompt.
ASSUMED_GROWTH, MIN_ASSUMED_TOKENS = 3, 1024
ENOUGH_ENDED, REMEMBERED_ENDED = 8, 512
RARELY = 32  # if fewer than one in so many come back to their prefix, there is none to keep
STOCK = 8  # calls that may wait here for room, so that it is taken as soon as it is free
ANY_NUMBER = 4096
REMEMBERED_BATCHES = 256

Key = tuple[str, int]  # a batch, and the number of a conversation in it


class Habits(Struct):
    """What has been seen of one batch's conversations."""

    ended: float = 0
    growth: float = 0  # in tokens, of all those
    lone: float = 0  # those that never came back to their prefix
    returned: float = 0  # those that did, whether or not they have ended

    @property
    def returns(self) -> bool:
        return self.lone < ENOUGH_ENDED or self.returned * RARELY >= self.lone

    def note_end(self, context: "Context") -> None:
        self.ended += 1
        self.growth += context.growth
        self.lone += not context.has_returned
        if self.ended >= REMEMBERED_ENDED:
            for name in self.__struct_fields__:
                setattr(self, name, getattr(self, name) / 2)


class Turn(Struct, eq=False):
    """One call of a conversation."""

    context: "Context"
    blocks: list[int]  # a hash of each whole block of its prompt, with all that comes before
    tokens: int  # of its prompt, and then also of its answer
    rank: tuple[int, int]  # among those that wait
    is_counted: bool = False


class Context(Struct, eq=False):
    """A conversation, as one replica knows it."""

    key: Key
    tenant: "Tenant"
    habits: Habits
    first: int  # the tokens of its first prompt here
    growth: int = 0  # the most tokens that it has had beyond those
    own: int = 0  # roughly, the tokens that it shares with no other
    has_returned: bool = False
    open_turns: int = 0  # that run or wait
    kept: list[Turn] = []  # those that have ended since its last one came
    idle_since: float = 0

    @property
    def needs_room(self) -> bool:
        return self.has_returned or self.habits.returns


class Tenant(Struct, eq=False):
    """One owner's part of the cache. Owners share no prefix."""

    weight: float = 1
    level: int = 0
    seen_at: float = 0
    users: Counter[int] = field(default_factory=Counter)  # of each block
    tokens: int = 0
    holders: dict[Context, None] = {}  # the conversations that have room, the oldest first
    waiting: list[Turn] = []
    planning: int = 0  # calls that are here, and have no prompt yet
    usual_need: int | None = None  # the tokens that its latest conversation was given


class Contexts:
    def __init__(self, cache_tokens: int, max_model_len: int) -> None:
        self._capacity = int(cache_tokens * FILL)
        self._longest = max_model_len
        self._tenants: dict[str, Tenant] = {}
        self._contexts: dict[Key, Context] = {}
        self._habits: dict[str, Habits] = {}
        self._arrivals = 0

    def __bool__(self) -> bool:
        return bool(self._tenants)

    def tenant(self, owner: str, weight: float, level: int, now: float) -> Tenant:
        if not (found := self._tenants.get(owner)):
            found = self._tenants[owner] = Tenant()
        found.weight, found.level, found.seen_at = weight, level, now
        return found

    def arrive(
        self, tenant: Tenant, key: Key, begun: bool, prompt: list[int], salt: Hashable
    ) -> tuple[Turn, bool]:
        """A call, and whether it may run now. If not, `admit` will give it."""
        if not (context := self._contexts.get(key)):
            context = self._contexts[key] = Context(
                key, tenant, self._habits_of(key[0]), len(prompt)
            )
        self._arrivals += 1
        rank = (0, key[1]) if begun else (1, self._arrivals)
        turn = Turn(context, _blocks_of(prompt, salt), len(prompt), rank)
        context.growth = max(context.growth, len(prompt) - context.first)
        if not context.has_returned and any(_goes_on(turn, last) for last in context.kept):
            context.has_returned = True
            context.habits.returned += 1
        context.open_turns += 1
        has_room = context in tenant.holders
        if has_room:
            self._count(turn)
        self._drop_kept(context)
        if has_room and context.open_turns == 1 and self._must_make_room(context):
            self._uncount(turn)
            del tenant.holders[context]
        elif has_room:
            return turn, True
        elif not context.needs_room:
            tenant.usual_need = 0
            return turn, True
        tenant.waiting.append(turn)
        return turn, False

    def leave(self, turn: Turn, written: int, now: float) -> None:
        """The call has ended, or has been dropped while it waited or ran."""
        context = turn.context
        context.open_turns, context.idle_since = context.open_turns - 1, now
        with suppress(ValueError):
            context.tenant.waiting.remove(turn)
        turn.tokens += written
        context.tenant.tokens += written * turn.is_counted
        context.growth = max(context.growth, turn.tokens - context.first)
        context.kept.append(turn)

    def end(self, keys: Iterable[Key], now: float) -> None:
        """Forget these conversations, and any that have been idle for too long."""
        long_ago = now - IDLE_SECONDS
        idle = [
            k for k, c in self._contexts.items() if not c.open_turns and c.idle_since < long_ago
        ]
        for key in (*keys, *idle):
            if (context := self._contexts.get(key)) and not context.open_turns:
                del self._contexts[key]
                self._drop_kept(context)
                context.tenant.holders.pop(context, None)
                if context.growth:  # or it never ran here, as when it was handed back
                    context.habits.note_end(context)
        in_use = {context.tenant for context in self._contexts.values()}
        in_use |= {its for its in self._tenants.values() if its.planning or its.seen_at > now - 1}
        self._tenants = {owner: its for owner, its in self._tenants.items() if its in in_use}

    def admit(self) -> list[Turn]:
        """The waiting calls that may run now: in order, and first for the owner that has least."""
        if not (wanting := [tenant for tenant in self._tenants.values() if tenant.waiting]):
            return []
        expected, admitted = self._expected(), []
        loads = self._loads(expected)
        for tenant in wanting:
            tenant.waiting.sort(key=lambda turn: turn.rank)
        while wanting := [tenant for tenant in wanting if tenant.waiting]:
            tenant = min(wanting, key=lambda its: (-its.level, loads[its] / its.weight))
            context = (turn := tenant.waiting[0]).context
            if context in tenant.holders or context.needs_room:
                shared = sum([block in tenant.users for block in turn.blocks]) * BLOCK_TOKENS
                need = turn.tokens - shared
                if context not in tenant.holders:
                    need += self._to_come(context, expected)
                    fits = sum(loads.values()) + need <= self._capacity
                    is_owed = loads[tenant] + need <= self._share(tenant) or not tenant.holders
                    if not (fits or (is_owed and self._share(tenant))):
                        break
                    tenant.holders[context], tenant.usual_need = None, max(need, 1)
                    context.own = turn.tokens - shared - context.growth
                self._count(turn)
                loads[tenant] += need
            admitted.append(tenant.waiting.pop(0))
        return admitted

    def room(self) -> dict[str, int]:
        """How many more conversations the queue should send of each owner."""
        free = self._capacity - sum(self._loads(self._expected()).values())

        def of(tenant: Tenant) -> int:
            if tenant.usual_need == 0 and not tenant.waiting:
                return ANY_NUMBER
            fitting = max(free, 0) // tenant.usual_need if tenant.usual_need else 0
            return min(fitting + STOCK - len(tenant.waiting) - tenant.planning, ANY_NUMBER)

        return {owner: of(tenant) for owner, tenant in self._tenants.items()}

    def _habits_of(self, batch: str) -> Habits:
        found = self._habits[batch] = self._habits.pop(batch, Habits())
        if len(self._habits) > REMEMBERED_BATCHES:
            del self._habits[next(iter(self._habits))]
        return found

    def _expected(self) -> dict[str, float]:
        """By batch, the growth that its conversations have shown. The short ones end first."""
        growth, count = Counter[str](), Counter[str]()
        for context in (c for tenant in self._tenants.values() for c in tenant.holders):
            growth[context.key[0]] += context.growth
            count[context.key[0]] += 1
        return {batch: growth[batch] / count[batch] for batch in count}

    def _to_come(self, context: Context, expected: dict[str, float]) -> int:
        habits, assumed = context.habits, max(ASSUMED_GROWTH * context.first, MIN_ASSUMED_TOKENS)
        learned = (habits.growth + assumed * max(ENOUGH_ENDED - habits.ended, 0)) / max(
            habits.ended, ENOUGH_ENDED
        )
        growth = min(max(learned, expected.get(context.key[0], 0)), self._longest - context.first)
        return max(int(growth) - context.growth, 0)

    def _loads(self, expected: dict[str, float]) -> dict[Tenant, int]:
        """The tokens that each owner's conversations have, and are expected to add."""
        return {
            tenant: tenant.tokens + sum([self._to_come(each, expected) for each in tenant.holders])
            for tenant in self._tenants.values()
        }

    def _share(self, tenant: Tenant) -> float:
        """What it can have whatever others hold, as for seats: by level, and then by weight."""
        rivals = [its for its in self._tenants.values() if its.holders or its.waiting]
        top = max(its.level for its in (tenant, *rivals))
        weights = sum([its.weight for its in {tenant, *rivals} if its.level == top])
        return self._capacity * tenant.weight / weights * (tenant.level == top)

    def _must_make_room(self, context: Context) -> bool:
        """Whether it is among the youngest that are too many. An owner's oldest always goes on."""
        tenant = context.tenant
        excess = sum([its.tokens for its in self._tenants.values()]) - self._capacity
        if excess <= 0 or context is next(iter(tenant.holders)):
            return False
        excess = min(excess, int(tenant.tokens - self._share(tenant)))
        for younger in reversed(tenant.holders):
            if excess <= 0 or younger is context:
                break
            excess -= younger.own + younger.growth
        return excess > 0

    def _count(self, turn: Turn) -> None:
        tenant = turn.context.tenant
        before = len(tenant.users)
        tenant.users.update(turn.blocks)
        tenant.tokens += (
            turn.tokens - (len(turn.blocks) - len(tenant.users) + before) * BLOCK_TOKENS
        )
        turn.is_counted = True

    def _uncount(self, turn: Turn) -> None:
        if not turn.is_counted:
            return
        tenant, users, still_used = turn.context.tenant, turn.context.tenant.users, 0
        for block in turn.blocks:
            if (left := users.pop(block) - 1) > 0:
                users[block] = left
                still_used += 1
        tenant.tokens -= turn.tokens - still_used * BLOCK_TOKENS
        turn.is_counted = False

    def _drop_kept(self, context: Context) -> None:
        while context.kept:
            self._uncount(context.kept.pop())


def _blocks_of(prompt: list[int], salt: Hashable) -> list[int]:
    packed, last = array("I", prompt), hash(salt)
    data, size = packed.tobytes(), BLOCK_TOKENS * packed.itemsize
    return [
        last := hash((last, data[end - size : end])) for end in range(size, len(data) + 1, size)
    ]


def _goes_on(turn: Turn, last: Turn) -> bool:
    """Whether it starts with at least half of that prompt. Some templates rewrite its end."""
    half = (len(last.blocks) + 1) // 2
    return turn.blocks[half - 1 : half] == last.blocks[half - 1 : half]
