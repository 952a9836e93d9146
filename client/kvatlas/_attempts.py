"""Which server to ask next for one query, and what to make of each outcome."""

import random
import time
from collections.abc import Iterator

from kvatlas._directory import PATIENCE_S, Directory
from kvatlas.transport.errors import KvatlasError, UnavailableError, read_error
from kvatlas.transport.link import Link, Outcome
from kvatlas.transport.queue_wait import SILENCE_S, QueueWait
from kvatlas_proto.v1.router_pb2 import Answer

_CATCH_UP_S = 0.01
_SPREAD_S = 2.0
_RETURN_S = 0.2  # how often to check whether a server is back


class Attempts:
    """The retry logic of one query. It does no I/O, so `Client` and `AsyncClient` share it."""

    def __init__(
        self,
        directory: Directory,
        model: str,
        timeout_s: float,
        hurry: bool,
        queue_wait: QueueWait | None,
    ) -> None:
        """`hurry` skips servers that are down or too busy, for a caller that has a fallback."""
        self.asked: list[Link] = []
        self.error: KvatlasError | None = None
        self.queue_wait = queue_wait
        self.deadline = time.monotonic() + timeout_s
        self._directory = directory
        self._model = model
        self._timeout_s = timeout_s
        self._hurry = hurry
        self._registry = directory.view.registry
        # Whether, in this round, some server answered too late, or from an outdated registry.
        self._late = self._behind = False

    def __iter__(self) -> Iterator[tuple[Link | None, float]]:
        """A link to ask and how long to wait for it, or no link and how long to pause."""
        yield from self._try_servers()
        queue_wait = self.queue_wait
        if not (queue_wait and queue_wait.due_at):
            return
        # The server that queued the request is gone. Wait until about when its turn would have
        # come, so that the engines do not get the whole queue in one burst.
        now = time.monotonic()
        jitter_s = random.uniform(0, _SPREAD_S)
        turn_at = min(max(queue_wait.due_at, now) + jitter_s, queue_wait.deadline)
        while (left_s := turn_at - time.monotonic()) > 0:
            yield None, min(left_s, _RETURN_S)
            if self._directory.best_link(self._model).responsive(PATIENCE_S):
                self.deadline = time.monotonic() + self._timeout_s
                yield from self._try_servers()

    def _try_servers(self) -> Iterator[tuple[Link | None, float]]:
        patience_s, desperate = PATIENCE_S, False
        while True:
            self._late = self._behind = False
            links = self._directory.links_for(self._model)
            for link in links:
                if self._worth_asking(link) if desperate else link.responsive(PATIENCE_S):
                    if (left := self.deadline - time.monotonic()) <= 0:
                        return
                    if self._hurry and not link.has_room(self._timeout_s) and not self._may_wait():
                        # Any other server would only relay it to this one.
                        self.error = UnavailableError(f"{link.address} has too much to answer")
                        return
                    self.asked.append(link)
                    yield link, min(left, patience_s) if len(links) > 1 else left
                self.error = self.error or link.error
            if (desperate and not self._late) or time.monotonic() >= self.deadline:
                return
            if self._late:
                patience_s *= 2
            elif self._behind:
                yield None, _CATCH_UP_S
            desperate = not (self._behind or self._late)

    def _may_wait(self) -> bool:
        """Whether the pool may queue this request.

        If so, a busy server is still asked, since placing the request without it would bypass
        admission control.
        """
        return bool(self.queue_wait) and self._directory.node_list.may_queue(self._model)

    def _worth_asking(self, link: Link) -> bool:
        """Whether to try a server as a last resort, after no responsive one has answered."""
        if link.error:
            # A stream that broke under this very query may well open again at once.
            return not self._hurry or link in self.asked
        if link.responsive(PATIENCE_S):
            return link not in self.asked
        silence_s = max(self._timeout_s, SILENCE_S) if self._may_wait() else self._timeout_s
        return not self._hurry or link.responsive(silence_s)

    def judge(self, link: Link, outcome: Outcome | None) -> Answer | None:
        """The answer if it is usable, or None to try again. Raises if a retry would not help."""
        queue_wait = self.queue_wait
        if queue_wait and queue_wait.due_at and time.monotonic() < queue_wait.deadline:
            self.deadline = max(self.deadline, queue_wait.left_at + self._timeout_s)
        if outcome is None:
            self._late = True
            self.error = UnavailableError(f"{link.address} did not answer in time")
        elif isinstance(outcome, KvatlasError):
            if not isinstance(outcome, UnavailableError):
                raise type(outcome)(*outcome.args)
            self.error = outcome
        elif (kind := outcome.WhichOneof("response")) == "error":
            self.error = read_error(outcome.error)
            if not outcome.error.transient:
                raise self.error
        else:
            stamp = getattr(outcome, kind or "place").stamp
            if stamp.revision >= self._registry.revision or stamp.registry_id != self._registry.id:
                return outcome
            self._behind = True
            self.error = UnavailableError(f"{link.address} has missed a change of the registry")
        return None

    @property
    def waited_ms(self) -> int:
        if not (self.queue_wait and self.queue_wait.due_at):
            return 0
        return int((time.monotonic() - self.queue_wait.began) * 1000)

    def failure(self) -> KvatlasError:
        error = self.error or UnavailableError("no server answered in time")
        return type(error)(*error.args)
