from kvatlas_agent.mirror.chains import Chain
from kvatlas_agent.mirror.claims import Claims

class Blocks:
    """The blocks of one attention group. Hashes are packed ids, as `events.msgpack` makes them.

    `size` is either a multiple of a grain, or divides one. Blocks smaller than a grain are called
    pages, and a grain is claimed only while all its pages are cached.
    """

    clock: int  # recorded on a block whenever an event proves that it is on the GPU
    def __init__(self, size: int) -> None: ...
    def __len__(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def claims(self) -> Claims: ...
    @property
    def doubts(self) -> int:
        """How many withdrawn blocks have been neither healed nor removed."""

    @property
    def table_bytes(self) -> int: ...
    def ending(self, hash: int) -> tuple[int, bytes] | None:
        """The key of a known block's last whole grain, and the tokens after that grain.

        The key is 0 if no router may match the block.
        """

    def holds(self, tier: int, hashes: bytes) -> bool: ...
    def is_empty(self) -> bool: ...
    def store(self, tier: int, hashes: bytes, chain: Chain, once: bool) -> None:
        """Count one more copy of each block. With `once`, skip blocks that the tier already has."""

    def store_known(self, tier: int, hashes: bytes, groups: list[Blocks], once: bool) -> int:
        """Like `store`, for blocks that one of `groups` knows by hash.

        Returns how many none knows.
        """

    def remove(self, tier: int, hashes: bytes) -> None: ...
    def drop(self, tier: int, hashes: bytes) -> int:
        """Remove all copies on a tier, and forget blocks left unused.

        Returns how many had a copy.
        """

    def heal(self, hash: int) -> None:
        """Restore the withdrawn claims of a block and its ancestors, which are proven to be cached.

        This also restores a block that was announced twice, counted once because of `once`, and so
        dropped at its first removal.
        """

    def withdraw_all(self) -> None:
        """Withdraw every claim, but keep the keys of GPU blocks so that `heal` can restore them."""

    def withdraw(self, keys: bytes, since: int) -> int:
        """Withdraw GPU claims, except those proven after `since`. Returns how many went."""

    def ban(self, adapters: set[int] | None) -> None:
        """Make the blocks of these adapters unmatchable, or those of all adapters for None.

        Their keys become 0, which later copies and descendants inherit.
        """

    def changed_records(self) -> bytes:
        """What to append to the saved records. It does not cover `withdraw_all`."""

    def all_records(self, chunk_bytes: int) -> list[bytes]: ...
    def restore(self, chunks: list[bytes]) -> None:
        """Fill an empty table from saved records, oldest first."""
