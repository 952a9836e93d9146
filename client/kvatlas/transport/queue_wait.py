"""A request's time in a server's admission queue, as its caller sees it."""

import time
from collections.abc import Callable

from kvatlas.transport.link import Link
from kvatlas_proto.v1.router_pb2 import Held, PlaceRequest

_CHECK_S = 1.0
# A queued request leaves a server that is silent this long; links ping every second.
SILENCE_S = 2.0
_GRACE_S = 2.0  # extra time after the request's deadline, for the rejection to arrive


class QueueWait:
    def __init__(self, request: PlaceRequest, tell: Callable[[Held], None]) -> None:
        self.began = time.monotonic() - request.waited_ms / 1000
        self.deadline = self.began + request.wait_ms / 1000
        # When its turn should come, by the last forecast. None if no server has queued it.
        self.due_at: float | None = None
        self.holder: Link | None = None
        self.left_at = 0.0  # when it last left a queue
        self._request, self._tell = request, tell

    def hear(self, link: Link, notice: Held) -> None:
        self.holder, self.due_at = link, time.monotonic() + notice.expected_ms / 1000
        self._tell(notice)

    def leave(self) -> None:
        """Leave the queue, and record the wait so far, so that the next server keeps its place."""
        if self.holder:
            self.holder, self.left_at = None, time.monotonic()
        if self.due_at is not None:
            self._request.waited_ms = int((time.monotonic() - self.began) * 1000) + 1


def more_time(
    link: Link, queue_wait: QueueWait | None, patience_s: float, deadline: float
) -> float:
    """How much longer to wait for an answer.

    A queued request waits while its server is alive. So does one that is on its way to that queue
    behind many others, since placing it without the server would let it pass them all.
    """
    if not (queue_wait and (queue_wait.holder is link or link.is_queueing)):
        return link.more_time(patience_s, deadline)
    left_s = min(queue_wait.deadline + _GRACE_S - time.monotonic(), _CHECK_S)
    return left_s if left_s > 0 and link.responsive(SILENCE_S) else 0.0
