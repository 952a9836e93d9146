"""Which nodes hold which keys. A node is known here only by its slot, a small integer."""

from array import array

from kvatlas_core.planes import Group

class Promise: ...

class Index:
    @property
    def slots(self) -> int:
        """One more than the highest slot that may be open."""

    @property
    def nbytes(self) -> int: ...
    def open(self) -> int:
        """The lowest free slot. It is empty, and hidden until described."""

    def close(self, slot: int) -> None:
        """Drop a slot's keys at once. `tidy` frees their memory, and then the slot."""

    def describe(self, slot: int, groups: tuple[Group, ...], visible: bool) -> None:
        """Set the attention groups that a slot is matched by. A hidden slot reaches nowhere."""

    def add(self, slot: int, tier: int, group: int, keys: bytes) -> None: ...
    def remove(self, slot: int, tier: int, group: int, keys: bytes) -> None: ...
    def promise(self, slot: int, keys: bytes, start: int) -> Promise | None:
        """Say that a slot is about to store a prompt's keys from `start` on, if it has any."""

    def retract(self, promise: Promise) -> None:
        """Do this once for each promise, void or not."""

    def void(self, slot: int | None = None) -> None:
        """Stop counting the promises made so far on one slot, or on all. `close` does so too."""

    def planes(self, slot: int) -> list[tuple[int, int, int, int]]:
        """(tier, group, number of keys, their XOR) of each plane where the slot has keys."""

    def match(self, keys: bytes, grains: int) -> Match:
        """Match the first `grains` keys of a prompt against every visible slot."""

    def tidy(self, budget: int) -> bool:
        """Sweep closed slots and shrink tables for about `budget` entries. True if more is left."""

class Match:
    """Lengths are in grains. `among` has one byte per slot, non-zero for those to consider."""

    @property
    def grains(self) -> int: ...
    def reach(self, slot: int) -> tuple[int, int, int, int]:
        """The longest prefix that the slot's engine can reuse, using tiers up to each one."""

    def expected(self, slot: int) -> int:
        """The reach over all tiers, continued by the keys promised on the slot.

        The first use settles it for every slot, so `hide` and `merge` must come before.
        """

    def longest(self, among: bytes) -> int:
        """The best reach over all tiers."""

    def longest_expected(self, among: bytes) -> int:
        """The best `expected`."""

    def holders(self, grains: int) -> list[int]:
        """The slots that reach at least this far over all tiers."""

    def hide(self, slot: int) -> None:
        """Set a slot's reach to 0."""

    def export(self, slots_by_tag: dict[int, int]) -> bytes:
        """The reaches of these slots, for another server to merge."""

    def merge(self, rows: bytes, slots_by_tag: dict[int, int]) -> None:
        """Take over exported reaches, and remove each tag that was found from `slots_by_tag`."""

class Quotes:
    def set(self, slot: int, quote: tuple[float, ...]) -> None:
        """A node's side of every cost, in this order:

        tag                    64 bits that place it in the consistent hash
        waiting_ms             the queue that stays until it is reported done
        ready_at_ms            when the rest of the queue should be done
        prefill_ms_per_token
        step_ms_per_token      what sharing a step adds to the request ahead
        decode_ms
        crowding_ms_per_token
        free_tokens, capacity_tokens
        request_share          of its KV, what comes free when one request ends
        stored_tokens
        returned_share         of those, the ones for families that the pool had lost
        size                   in any unit; its fair share of the stored tokens goes by this
        """

class Survey:
    """One request's cost on every slot, where `new` is the tokens that a slot would prefill:

    queue      waiting + time to ready + min(new, step_tokens) x step, unless long overdue
               + turnover x the share of capacity that must come free, at least a request's;
               an hour if it never can
    prefill    new x prefill
    reload     the tokens from each slower tier x its rate
    network    as given for the slot
    decode     decode + new x crowding
    recompute  new x price + pressure x excess x (1 + growth x excess / capacity),
               where `excess` is what it stored beyond (bound x its fair share + slack)
               + balance x (1 + lean / (1 + |lean|)), where `lean` is
               gain x (stored / fair share - 1) + apart x (its returned share - that of all),
               but at least 0 beyond the nearest slots
    tail       weight x what queue + prefill + reload exceed `from` by, up to `span`

    Fair shares are of what the slots nearest on the network stored.
    A slot that only decodes waits for room alone, and receives `new` at the CPU tier's rate.
    """

    def __init__(
        self,
        quotes: Quotes,
        match: Match,
        among: bytes,
        network_ms: array[float],
        terms: tuple[float, ...],
    ) -> None:
        """`terms` are now_ms, tokens, grain, step_tokens, turnover_ms, then the ms per token of
        CPU, disk, external, price and pressure, then bound, slack and growth, then balance,
        gain and apart, then the tail's from, span and weight, and decode-only.
        """

    def cost(self, slot: int) -> tuple[float, ...]:
        """The seven terms above, for a slot in `among` or outside it."""

    def cheapest(self, count: int) -> list[int]:
        """Up to 32 slots, cheapest first; on a tie, the one that stored less."""

    def underused(self) -> int:
        """The cheapest slot, unless one with less of the prompt stored under half its fair share,
        and what it is short by, valued like an excess, makes up for its higher cost.
        """

    def by_hash(self, family: int, tolerance_ms: float) -> int:
        """The rendezvous choice among the slots that are nearly as cheap as the cheapest.

        Left out are those under pressure, and those with less of the prompt or further from it.
        """
