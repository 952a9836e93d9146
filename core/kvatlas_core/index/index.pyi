"""Which nodes hold which keys. A node is known here only by its slot, a small integer."""

from collections.abc import Iterable

from kvatlas_core.index.match import Match
from kvatlas_core.index.planes import Group
from kvatlas_core.index.promises import Promise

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

    def describe(
        self, slot: int, groups: tuple[Group, ...], visible: bool, chunks: tuple[int, ...] = ()
    ) -> None:
        """Set the attention groups that a slot is matched by. A hidden slot matches nothing.

        `chunks` gives, by tier, the size in grains of the chunks that the engine loads only whole.
        """

    def add(self, slot: int, tier: int, group: int, keys: bytes) -> None: ...
    def remove(self, slot: int, tier: int, group: int, keys: bytes) -> None: ...
    def partition(
        self, slots: Iterable[int], tier: int, group: int, keys: bytes
    ) -> tuple[bytes, bytes]:
        """The keys that any of these slots holds in a plane, and the rest."""

    def promise(self, slot: int, keys: bytes, start: int) -> Promise | None:
        """Say that a slot is about to store a prompt's keys from `start` on, if it has any."""

    def retract(self, promise: Promise) -> None:
        """Remove a promise. Call it once for each promise, even one that has been voided."""

    def void(self, slot: int | None = None) -> None:
        """Stop counting the promises made so far on one slot, or on all. `close` does so too."""

    def planes(self, slot: int) -> list[tuple[int, int, int, int]]:
        """(tier, group, number of keys, their XOR) of each plane where the slot has keys."""

    def match(self, keys: bytes, grains: int) -> Match:
        """Match the first `grains` keys of a prompt against every visible slot."""

    def tidy(self, budget: int) -> bool:
        """Sweep closed slots and shrink tables for about `budget` entries. True if more is left."""
