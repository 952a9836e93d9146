"""The client for threads."""

import time
from queue import Empty, SimpleQueue
from typing import Self, Unpack

from kvatlas._attempts import Attempts
from kvatlas._base import ClientBase
from kvatlas._placement import Placement
from kvatlas._results import NodeStatus, Overlaps, read_overlaps
from kvatlas.transport.link import Outcome
from kvatlas.transport.queries import OverlapOptions, PlaceOptions, Tokens
from kvatlas.transport.queue_wait import more_time
from kvatlas.transport.tracing import asking
from kvatlas_proto.v1.router_pb2 import Answer, Query


class Client(ClientBase):
    """Share one among all the threads of a process: their calls travel in common batches."""

    def place(self, model: str, tokens: Tokens, **options: Unpack[PlaceOptions]) -> Placement:
        """Choose a node for a prompt and book it.

        With `wait_s`, the pool may hold it until a node is ready, or raise OverloadedError.
        If no server answers in time, this chooses among the last known nodes and sets `degraded`.
        """
        query = self._queries.place(model, tokens, options)
        attempts = self._attempts(model, query.place)
        with asking("kvatlas.place", model, query) as span:
            try:
                answer = _ask(query, attempts)
            except KeyboardInterrupt:
                self._give_up(query, attempts)
                raise
            return self._placement(query, answer, attempts, span)

    def overlap(self, model: str, tokens: Tokens, **options: Unpack[OverlapOptions]) -> Overlaps:
        """How much of a prompt each node has cached. Books nothing."""
        query = self._queries.overlap(model, tokens, options)
        attempts = self._attempts(model)
        with asking("kvatlas.overlap", model, query):
            if answer := _ask(query, attempts):
                return read_overlaps(answer.overlap)
            raise attempts.failure()

    def nodes(self, model: str | None = None) -> list[NodeStatus]:
        """The nodes of one pool, or of all. A model that has none gives an empty list."""
        return self._nodes(model)

    def close(self) -> None:
        """Send the last reports and disconnect."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _ask(query: Query, attempts: Attempts) -> Answer | None:
    queue_wait = attempts.queue_wait
    for link, wait_s in attempts:
        if not link:
            time.sleep(wait_s)
            continue
        inbox: SimpleQueue[Outcome] = SimpleQueue()
        query_id = link.ask(
            query, inbox.put, attempts.deadline, queue_wait.hear if queue_wait else None
        )
        outcome, more_s = None, wait_s
        while more_s and outcome is None:
            try:
                outcome = inbox.get(timeout=more_s)
            except Empty:
                more_s = more_time(link, queue_wait, wait_s, attempts.deadline)
        if outcome is None:
            link.abandon(query_id)
        if queue_wait:
            queue_wait.leave()
        if answer := attempts.judge(link, outcome):
            return answer
    return None
