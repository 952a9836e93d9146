"""Which nodes hold which keys. A node is known here only by its slot, a small integer."""

from array import array

from kvatlas_core.planes import Group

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
        """Set the attention groups that a slot is matched by. A hidden slot matches nothing."""

    def add(self, slot: int, tier: int, group: int, keys: bytes) -> None: ...
    def remove(self, slot: int, tier: int, group: int, keys: bytes) -> None: ...
    def book(self, slot: int, keys: bytes, start: int, booked: bool) -> None:
        """Mark or unmark a prompt's keys from grain `start` on as about to be stored."""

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
        """The reach over all tiers, continued by the keys booked on the slot."""

    def longest(self, among: bytes) -> int:
        """The best reach over all tiers."""

    def longest_expected(self, among: bytes) -> int:
        """The best `expected`."""

    def holders(self, grains: int) -> list[int]:
        """The slots that reach at least this far over all tiers."""

    def shortlist(
        self, among: bytes, base: array[float], slope: array[float], count: int
    ) -> list[int]:
        """Up to 32 slots with the lowest `base + slope * grains not expected`, lowest first."""

    def hide(self, slot: int) -> None:
        """Set a slot's reach to 0."""

    def export(self, slots_by_tag: dict[int, int]) -> bytes:
        """The reaches of these slots, for another server to merge."""

    def merge(self, rows: bytes, slots_by_tag: dict[int, int]) -> None:
        """Take over exported reaches, and remove each tag that was found from `slots_by_tag`."""
