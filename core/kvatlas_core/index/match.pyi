class Match:
    """Lengths are in grains. `mask` has one byte per slot, non-zero for those to consider."""

    @property
    def grains(self) -> int: ...
    def reach(self, slot: int) -> tuple[int, int, int, int]:
        """The longest prefix that the slot's engine can reuse, using tiers up to each one."""

    def expected(self, slot: int) -> int:
        """The slot's reach over all tiers, extended by the keys that its bookings will store.

        The first call computes and caches this for every slot, so call `hide` and `merge` before.
        """

    def longest(self, mask: bytes) -> int:
        """The best reach over all tiers."""

    def longest_expected(self, mask: bytes) -> int:
        """The best `expected`."""

    def holders(self, grains: int) -> list[int]:
        """The slots that reach at least this far over all tiers."""

    def hide(self, slot: int) -> None:
        """Set a slot's reach to 0."""

    def guess(self, slot: int, grains: int) -> None:
        """Raise a slot's `expected` to this, and leave its reach alone."""

    def share(self, store: int, readers: list[int]) -> None:
        """Give these slots a store's reach on their external tier, and hide the store's slot."""

    def extend(self, rows: bytes, slots_by_tag: dict[int, int]) -> None:
        """Like `merge`, but of several reaches for one slot the longest counts."""

    def export(self, slots_by_tag: dict[int, int]) -> bytes:
        """The reaches of these slots, for another server to merge."""

    def merge(self, rows: bytes, slots_by_tag: dict[int, int]) -> None:
        """Take over exported reaches, and remove each tag that was found from `slots_by_tag`."""
