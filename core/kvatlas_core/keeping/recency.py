"""A coarse model of one engine's LRU order, which tells when a prefix nears eviction.

Events show what an engine stores and evicts, but not what it reuses. So this follows the requests
that a node has run, by one key in every MARK_TOKENS. Keys that were last used at about the same
time form a generation. Its depth is the size of itself and of all younger generations, and the
engine evicts it once that exceeds the room that running requests leave.
"""

from typing import Final

from kvatlas_core.fleet.request import MARK_TOKENS

_GENERATIONS: Final = 12  # that fill the room
_NEAR_EVICTION: Final = 0.7  # of the room; the rest is for traffic that comes before the renewal
_OLDER_HALF: Final = 0.5


class Generation:
    def __init__(self) -> None:
        self.keys: set[int] = set()
        self.other_tokens = 0  # replies, and the ends of prompts behind their last sampled key
        self.followed: set[int] = set()  # keys that age with it, but take no room
        self.is_old = False  # it has come near eviction

    @property
    def tokens(self) -> int:
        return len(self.keys) * MARK_TOKENS + self.other_tokens

    def absorb(self, other: "Generation") -> None:
        self.keys |= other.keys
        self.followed |= other.followed
        self.other_tokens += other.other_tokens


class Recency:
    def __init__(self) -> None:
        self._generations = [Generation()]  # the youngest first
        # The hits so far for each token of the cache's older half. Its growth over some time is
        # what the cache would have lost in that time for each token less of room.
        self.hits_per_old_token = 0.0

    def use(self, keys: list[int], other_tokens: int, room: int) -> None:
        """A request has ended, so the engine has put its blocks last in line for eviction."""
        self.hits_per_old_token += self.renew(keys, room) / (room * _OLDER_HALF)
        self._generations[0].other_tokens += other_tokens

    def renew(self, keys: list[int], room: int) -> int:
        """Make keys the youngest. Returns how many tokens of them were in the older half."""
        left, depth, old_tokens = set(keys), 0, 0
        for generation in self._generations:
            size = generation.tokens
            if found := generation.keys & left:
                generation.keys -= found
                left -= found
                if depth + size / 2 > room * _OLDER_HALF:
                    old_tokens += len(found) * MARK_TOKENS
                if not left:
                    break
            depth += size
        if self._generations[0].tokens * _GENERATIONS >= room:
            self._start_generation(room)
        self._generations[0].keys.update(keys)
        return old_tokens

    def follow(self, key: int) -> None:
        """Have `age` return this key once more, as if it had been renewed now."""
        self._generations[0].followed.add(key)

    def would_be_gone(self, key: int, room: int) -> bool:
        """Whether a key that was last renewed or followed near eviction has since been due."""
        depth = 0
        for generation in self._generations:
            depth += generation.tokens
            if key in generation.keys or key in generation.followed:
                return depth - generation.tokens / 2 > room * (1 - _NEAR_EVICTION)
        return True

    def old_tokens(self, keys: list[int]) -> int:
        """How much of a prefix is near eviction, or gone. Other prompts may keep its start."""
        left = set(keys)
        for generation in self._generations:
            if not generation.is_old:
                left -= generation.keys & left
        return len(left) * MARK_TOKENS

    def age(self, room: int) -> list[Generation]:
        """The generations that have come near eviction since the last call."""
        depth, aged = self._generations[0].tokens, []
        for position, generation in enumerate(self._generations[1:], 1):
            if depth > room and generation.is_old:
                del self._generations[position:]
                break
            depth += generation.tokens
            if depth > room * _NEAR_EVICTION and not generation.is_old:
                generation.is_old = True
                aged.append(generation)
        return aged

    def _start_generation(self, room: int) -> None:
        """Reuse thins out the older generations, so small neighbours are joined."""
        joined = self._generations[:1]
        for generation in self._generations[1:]:
            younger = joined[-1]
            is_small = (younger.tokens + generation.tokens) * _GENERATIONS <= room
            if is_small and younger.is_old == generation.is_old:
                younger.absorb(generation)
            else:
                joined.append(generation)
        self._generations = [Generation(), *joined]
