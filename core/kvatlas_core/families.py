"""Which families of prompts a pool has met, so that it can tell one that returns from a one-off."""

from array import array

_SLOTS = 1 << 16  # 256 KiB


class Families:
    """Each slot holds half of one 64-bit name, until another that falls on it takes its place."""

    def __init__(self) -> None:
        self._marks = array("I", [0]) * _SLOTS

    def __contains__(self, family: int | None) -> bool:
        return family is not None and self._marks[family % _SLOTS] == family >> 32 | 1

    def add(self, family: int) -> None:
        self._marks[family % _SLOTS] = family >> 32 | 1
