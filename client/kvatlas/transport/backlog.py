"""How many queries a server has yet to answer, and how fast it has been answering."""

_ASSUMED_PER_S = 4_000.0
_LEAST_QUERIES = 16
_SHARE = 0.4  # the share of its timeout that a query may expect to wait behind others
_RETURN_SHARE = 0.1
_MEMORY_S = 5.0


class Backlog:
    """The unanswered queries of one link. Requests in an admission queue do not count."""

    def __init__(self) -> None:
        # By query id: when it was asked, its position in the backlog, and its deadline.
        self._pending: dict[int, tuple[float, int, float]] = {}
        self._per_s = _ASSUMED_PER_S
        self._slow_at = float("-inf")

    def has_room(self, timeout_s: float, now: float) -> bool:
        """Whether one more query can expect its answer in good time."""
        if now - self._slow_at > _MEMORY_S:
            self._per_s = max(self._per_s, _ASSUMED_PER_S)
        return len(self._pending) < max(self._per_s * timeout_s * _SHARE, _LEAST_QUERIES)

    def add(self, query_id: int, deadline: float, now: float) -> None:
        self._pending[query_id] = now, len(self._pending) + 1, deadline

    def latest_start(self, query_id: int) -> float:
        """The deadline to give the server, which leaves time for the answer to travel back."""
        asked_at, _, deadline = self._pending[query_id]
        return deadline - _RETURN_SHARE * (deadline - asked_at)

    def settle(self, query_id: int, now: float) -> None:
        """Remove a query that was answered or queued, and learn the server's rate from it.

        A slow answer can only lower the rate, since queries before it may have been skipped. A
        quick one can only raise it, since the server may have been idle.
        """
        if pending := self._pending.pop(query_id, None):
            asked_at, position, deadline = pending
            per_s = position / max(now - asked_at, 0.001)
            if now - asked_at > _SHARE * (deadline - asked_at):
                self._per_s, self._slow_at = min(self._per_s, per_s), now
            else:
                self._per_s = max(self._per_s, per_s)

    def give_up(self, query_id: int, now: float) -> None:
        """Remove an abandoned query. It counts as a slow answer only if its deadline has passed."""
        if (pending := self._pending.get(query_id)) and now < pending[2]:
            del self._pending[query_id]
        self.settle(query_id, now)

    def clear(self) -> None:
        self._pending.clear()
