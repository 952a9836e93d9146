"""The prompts that a node is running, to tell how much of their KV cache they share."""

from bisect import bisect_left

from kvatlas_core.keys import KEY_BYTES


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
        before = _common_grains(keys, self._keys[position - 1]) if position else 0
        after = _common_grains(keys, self._keys[position]) if position < len(self._keys) else 0
        return max(before, after)


def _common_grains(keys: bytes, other: bytes) -> int:
    """A key stands for all that precedes it, so a binary search finds where two prompts part."""
    low, high = 0, min(len(keys), len(other)) // KEY_BYTES
    while low < high:
        middle = (low + high + 1) // 2
        start, end = (middle - 1) * KEY_BYTES, middle * KEY_BYTES
        if keys[start:end] == other[start:end]:
            low = middle
        else:
            high = middle - 1
    return low
