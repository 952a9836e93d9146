"""Responses by the digest of their whole request."""

from kvatlas_core.arc import Arc
from kvatlas_gateway.response_cache.rules import Freshness, StoredResponse


class ExactCache:
    def __init__(self, capacity_bytes: int) -> None:
        self._entries: Arc[bytes, StoredResponse] = Arc(capacity_bytes)

    def size(self) -> int:
        return self._entries.weight

    def find(self, key: bytes, freshness: Freshness) -> StoredResponse | None:
        stored = self._entries.peek(key)
        return self._entries.get(key) if stored and freshness.admits(stored) else None

    def put(self, key: bytes, stored: StoredResponse) -> None:
        self._entries.put(key, stored, stored.size)

    def empty(self, pool: str) -> None:
        for key in [key for key, stored in self._entries.items() if stored.pool == pool]:
            self._entries.pop(key)
