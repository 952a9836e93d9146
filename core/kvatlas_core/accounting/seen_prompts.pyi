"""A memory, of fixed size, of the prompts that a pool has placed."""

SKETCH_START: int
SKETCH_END: int

class SeenPrompts:
    @property
    def arrivals(self) -> int:
        """How many prompts it has been shown."""

    @property
    def nbytes(self) -> int: ...
    def see(self, keys: bytes, grains: int, scope: int, held: int) -> tuple[int, int, int]:
        """Remember a prompt's first `grains` keys, apart from those of any other `scope`.

        Returns the longest prefix that was seen before, in grains; the arrival that last showed
        it; and, if it is longer than `held`, its reuse distance: the distinct grains seen since,
        which is the size of the smallest LRU cache that would still hold it.
        """

    def see_sketch(self, sketch: int) -> bool:
        """Remember a sketch of the latest prompt. True if an earlier one had it too."""

def sketch(tokens: bytes, seed: int) -> int:
    """A 32-bit similarity hash. Two prompts probably have the same one if they share most of their
    tokens 256 to 1,279.

    Unlike a key, it does not depend on what comes before those tokens or on their exact position.
    It is 0 for a prompt under 384 tokens. `tokens` are packed.
    """
