"""A request's time in a server's queue, as the one who asked sees it."""

import time
from collections.abc import Callable

from kvatlas.transport.link import Link
from kvatlas_proto.v1.router_pb2 import Held, PlaceRequest

_CHECK_S = 1.0
_SILENCE_S = 2.0  # of a server that holds it; links ping every second
_GRACE_S = 2.0  # beyond its wait, for the refusal to arrive


class QueueWait:
    def __init__(self, request: PlaceRequest, tell: Callable[[Held], None]) -> None:
        self.began = time.monotonic() - request.waited_ms / 1000
        self.deadline = self.began + request.wait_ms / 1000
        self.due_at: float | None = None  # as last forecast; None if no server has held it
        self.holder: Link | None = None
        self.left_at = 0.0  # the last queue
        self._request, self._tell = request, tell

    def hear(self, link: Link, notice: Held) -> None:
        self.holder, self.due_at = link, time.monotonic() + notice.expected_ms / 1000
        self._tell(notice)

    def leave(self) -> None:
        """It may go to another server, which keeps its place in the order."""
        if self.holder:
            self.holder, self.left_at = None, time.monotonic()
        if self.due_at is not None:
            self._request.waited_ms = int((time.monotonic() - self.began) * 1000) + 1


def more_time(
    link: Link, queue_wait: QueueWait | None, patience_s: float, deadline: float
) -> float:
    """How much longer to wait for an answer. A held request waits while its server lives."""
    if not (queue_wait and queue_wait.holder is link):
        return link.more_time(patience_s, deadline)
    left_s = min(queue_wait.deadline + _GRACE_S - time.monotonic(), _CHECK_S)
    return left_s if left_s > 0 and link.responsive(_SILENCE_S) else 0.0
