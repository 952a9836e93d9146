"""The prompts that a node is running, to tell how much of their KV cache they share."""

from bisect import bisect_left

from kvatlas_core.keys import common_keys


class RunningPrompts:
    """Their keys are sorted, so a prompt shares the most with one of its two neighbours."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []

    def add(self, keys: bytes) -> int:
        """Returns how many grains of it the others already hold."""
        position = bisect_left(self._keys, keys)
        shared = self._shared_grains(keys, position)
        self._keys.insert(position, keys)
        return shared

    def remove(self, keys: bytes) -> int:
        """Returns how many grains of it the others still hold."""
        position = bisect_left(self._keys, keys)
        del self._keys[position]
        return self._shared_grains(keys, position)

    def _shared_grains(self, keys: bytes, position: int) -> int:
        before = common_keys(keys, self._keys[position - 1]) if position else 0
        after = common_keys(keys, self._keys[position]) if position < len(self._keys) else 0
        return max(before, after)
