"""One batched stream to one server, kept open by a thread."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from kvatlas.transport.backlog import Backlog
from kvatlas.transport.channels import call_error, open_channel, retry_delay
from kvatlas.transport.credentials import Credentials, call_metadata
from kvatlas.transport.errors import KvatlasError, UnavailableError
from kvatlas.transport.protocol import PROTOCOL_HEADER, refuse_older_server
from kvatlas_proto.v1.registry_pb2 import View
from kvatlas_proto.v1.router_pb2 import (
    Answer,
    BookingReport,
    Held,
    NodeListUpdate,
    Query,
    RouteRequest,
    RouteResponse,
)

Outcome = Answer | KvatlasError
# Takes the link, an update, and whether that is the first of a new stream.
OnNodes = Callable[["Link", NodeListUpdate, bool], None]

_QUEUEING_S = 2.0
_BATCH_QUERIES = 64
_BATCH_REPORTS = 1024
_BATCH_BYTES = 1 << 20
# Reports are kept while the server is unreachable. Leases end the bookings of any that are dropped.
_KEPT_REPORTS = 50_000
_OPEN_BATCHES = 2  # with this many batches unanswered, queries wait to share the next one
_RIDE_ALONG_S = 0.005  # the longest that a query or report waits to be batched

log = logging.getLogger("kvatlas")


class Link:
    """Thread-safe. Callbacks run on the link's own thread and must not block."""

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        method: Callable[[grpc.Channel], Any],
        on_view: Callable[[View], None],
        on_nodes: OnNodes,
        ping_s: float = 1.0,
    ) -> None:
        self.address = address
        self.error: KvatlasError | None = None  # why the last stream ended, until one answers
        self._credentials = credentials
        self._method = method
        self._on_view, self._on_nodes = on_view, on_nodes
        self._ping_s = ping_s
        self._ids = itertools.count(1)
        self._changed = threading.Condition(threading.Lock())
        self._queries: dict[int, Query] = {}
        self._reports: deque[BookingReport] = deque(maxlen=_KEPT_REPORTS)
        self._waiting: dict[int, Callable[[Outcome], None]] = {}
        self._on_queued: dict[int, Callable[[Link, Held], None]] = {}
        self._queued_at = float("-inf")
        self._backlog = Backlog()
        self._channel: grpc.Channel | None = None
        self._has_nodes = False  # the present stream has brought a node list
        self._open_batches = 0
        self._awaited_since: float | None = time.monotonic()
        self._heard_at = float("-inf")
        self._closed = False
        self._thread = threading.Thread(target=self._run, name=f"kvatlas {address}", daemon=True)
        self._thread.start()

    def responsive(self, patience_s: float) -> bool:
        """False if the stream is broken, or a response has been awaited for over `patience_s`."""
        since = self._awaited_since
        return self.error is None and (since is None or time.monotonic() - since < patience_s)

    def heard_within(self, seconds: float) -> bool:
        return self.error is None and time.monotonic() - self._heard_at < seconds

    @property
    def is_queueing(self) -> bool:
        """Whether the server has just queued a request under admission control."""
        return time.monotonic() - self._queued_at < _QUEUEING_S

    def has_room(self, timeout_s: float) -> bool:
        """False if the server already has more queries than it can answer in time."""
        return self._backlog.has_room(timeout_s, time.monotonic())

    def more_time(self, patience_s: float, deadline: float) -> float:
        """How much longer to wait for an answer, or 0 to give up.

        A server that answers other queries is busy and not down, and another server would only
        relay the query back to it.
        """
        left_s = min(patience_s, deadline - time.monotonic())
        return left_s if left_s > 0 and self.heard_within(patience_s) else 0.0

    def ask(
        self,
        query: Query,
        deliver: Callable[[Outcome], None],
        deadline: float,
        on_queued: "Callable[[Link, Held], None] | None" = None,
    ) -> int:
        """Queue a query. On a broken link this also brings the next attempt to connect forward."""
        with self._changed:
            query_id = next(self._ids)
            if not self._closed:
                self._queries[query_id] = query
                self._waiting[query_id] = deliver
                self._backlog.add(query_id, deadline, time.monotonic())
                if on_queued:
                    self._on_queued[query_id] = on_queued
                self._changed.notify_all()
                return query_id
        deliver(UnavailableError(f"the link to {self.address} is closed"))
        return query_id

    def abandon(self, query_id: int) -> None:
        with self._changed:
            self._queries.pop(query_id, None)
            self._waiting.pop(query_id, None)
            self._on_queued.pop(query_id, None)
            self._backlog.give_up(query_id, time.monotonic())

    def report(self, report: BookingReport) -> None:
        with self._changed:
            self._reports.append(report)
            if len(self._reports) == 1:
                self._changed.notify_all()

    def close(self, wait_s: float = 0.0) -> None:
        """Give the queued reports up to `wait_s` to reach the server."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if wait_s:
            self._thread.join(wait_s)
        if channel := self._channel:
            channel.close()
        if wait_s:
            self._thread.join(wait_s)

    def _run(self) -> None:
        failures = 0
        while not self._closed:
            error = self._stream()
            failures = failures + 1 if self.error else 0
            if not (self.error or self._closed):
                log.info("%s", error)
            self._fail(error)
            time.sleep(retry_delay(0) if failures else 0)
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._queries, retry_delay(failures))
        self._fail(UnavailableError(f"the link to {self.address} is closed"))

    def _stream(self) -> KvatlasError:
        """Run one stream to its end, and return why it ended."""
        try:
            metadata = (*call_metadata(self._credentials), PROTOCOL_HEADER)
            with open_channel(self.address, self._credentials) as channel:
                self._channel, self._has_nodes = channel, False
                responses = self._method(channel)(self._requests(channel), metadata=metadata)
                for number, response in enumerate(responses):
                    if not number:
                        refuse_older_server(self.address, responses.initial_metadata())
                    self._heard(response)
                    self._deliver(response)
        except grpc.RpcError as failure:
            return call_error(self.address, failure)
        except KvatlasError as error:
            return error
        except ValueError:
            if not self._closed:  # gRPC raises it for a channel that `close` has just closed
                raise
        return UnavailableError(f"{self.address} is unavailable: it ended the stream")

    def _deliver(self, response: RouteResponse) -> None:
        if response.HasField("view"):
            self._on_view(response.view)
        if response.HasField("nodes"):
            self._on_nodes(self, response.nodes, not self._has_nodes)
            self._has_nodes = True
        for notice in response.held:
            if on_queued := self._on_queued.get(notice.id):
                on_queued(self, notice)
        for answer in response.answers:
            self._on_queued.pop(answer.id, None)
            if deliver := self._waiting.pop(answer.id, None):
                deliver(answer)

    def _heard(self, response: RouteResponse) -> None:
        with self._changed:
            self.error = self._awaited_since = None
            self._heard_at = now = time.monotonic()
            for notice in response.held:
                self._backlog.settle(notice.id, now)
                self._queued_at = now
            for answer in response.answers:
                self._backlog.settle(answer.id, now)
            self._open_batches = max(self._open_batches - 1, 0)
            if self._queries:
                self._changed.notify_all()

    def _fail(self, error: KvatlasError) -> None:
        with self._changed:
            self.error, self._channel, self._open_batches = error, None, 0
            waiting, self._waiting = self._waiting, {}
            self._queries.clear()
            self._on_queued.clear()
            self._backlog.clear()
            self._changed.notify_all()
        for deliver in waiting.values():
            deliver(error)

    def _requests(self, channel: grpc.Channel) -> Iterator[RouteRequest]:
        """gRPC drains this from a thread of its own, one write at a time."""

        def over() -> bool:
            return self._closed or self._channel is not channel

        def has_work() -> bool:
            return bool(self._queries or (self._reports and not self.error)) or over()

        def urgent() -> bool:
            return (bool(self._queries) and self._open_batches < _OPEN_BATCHES) or over()

        yield RouteRequest(watch_nodes=True)
        while True:
            with self._changed:
                if self._changed.wait_for(has_work, self._ping_s):
                    self._changed.wait_for(urgent, _RIDE_ALONG_S)
                elif self._awaited_since is not None:
                    continue  # a ping is already unanswered, so another would show nothing
                if self._channel is not channel or (self._closed and not self._reports):
                    return
                request = self._take_batch()
            yield request

    def _take_batch(self) -> RouteRequest:
        count = min(len(self._reports), _BATCH_REPORTS) if not self.error or self._closed else 0
        request = RouteRequest(reports=[self._reports.popleft() for _ in range(count)])
        request.clock_ms, size = int(time.monotonic() * 1000), 0
        for query_id in list(itertools.islice(self._queries, _BATCH_QUERIES)):
            query = self._queries.pop(query_id)
            sent = request.queries.add()
            sent.CopyFrom(query)
            sent.id = query_id
            # One that may wait belongs in the server's queue, however late it gets there.
            if not (query_id in self._on_queued and self.is_queueing):
                sent.deadline_ms = int(self._backlog.latest_start(query_id) * 1000)
            if self._queries and (size := size + query.ByteSize()) > _BATCH_BYTES:
                break
        request.ping = not request.queries and (
            not count or time.monotonic() - self._heard_at > self._ping_s
        )
        if request.queries or request.ping:
            self._open_batches += 1
            self._awaited_since = self._awaited_since or time.monotonic()
        return request
