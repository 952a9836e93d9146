"""All that `Client` and `AsyncClient` do, except waiting for an answer."""

import atexit
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvatlas._attempts import Attempts
from kvatlas._directory import Directory
from kvatlas._open import OpenPlacements
from kvatlas._placement import Placement
from kvatlas._results import NodeStatus, read_status
from kvatlas._roster import Roster
from kvatlas.transport.channels import parse_addresses
from kvatlas.transport.credentials import (
    Credentials,
    call_metadata,
    channel_credentials,
    key_secret,
)
from kvatlas.transport.errors import InvalidRequestError, SetupError
from kvatlas.transport.hold import Hold
from kvatlas.transport.link import Link
from kvatlas.transport.queries import Queries
from kvatlas.transport.tracing import describe_placement
from kvatlas_core.clock import RetentionClock
from kvatlas_proto.v1.router_pb2 import (
    Answer,
    BookingReport,
    ListNodesRequest,
    ListNodesResponse,
    PlaceRequest,
    PlaceResponse,
    Query,
)
from kvatlas_proto.v1.types_pb2 import EVICTION_PRIORITY

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_HEARING_S = 2.5  # links ping every second
_LIST_TIMEOUT_S = 5.0
_CALM_S = 0.25  # since the last degraded placement
_QUIET_S = 10.0  # after as long without one, the next is logged
_BOOKED_AT_ONCE = 32
_TOLD_AT_ONCE = 100
_NONE_OPEN = OpenPlacements()

log = logging.getLogger("kvatlas")


class Routing:
    def __init__(
        self,
        servers: str | Sequence[str] = "127.0.0.1:7400",
        *,
        timeout_s: float = 1.0,
        zone: str | None = None,
        credentials: Credentials | None = None,
        secret: bytes | str | None = None,
    ) -> None:
        """
        servers: one server, or several of one cluster.
        timeout_s: how long to wait for an answer before `place` does without.
        zone: where this router is, to price the network.
        credentials: by default from the environment; see `Credentials.from_env`.
        secret: the fleet secret; by default KVATLAS_KEY_SECRET_FILE or KVATLAS_KEY_SECRET.
        """
        if not (isinstance(timeout_s, int | float) and 0 < timeout_s < threading.TIMEOUT_MAX):
            raise SetupError(f"timeout_s must be a positive number of seconds, not {timeout_s!r}")
        for name, given, kind in (
            ("zone", zone, str),
            ("credentials", credentials, Credentials),
            ("secret", secret, (bytes, str)),
        ):
            if given is not None and not isinstance(given, kind):
                raise SetupError(f"{name} cannot be of type {type(given).__name__}")
        credentials = credentials or Credentials.from_env()
        call_metadata(credentials)  # a missing file should fail here, not on some later request
        channel_credentials(credentials)
        self._timeout_s = timeout_s
        secret = key_secret() if secret is None else os.fsencode(secret).strip()
        self._queries = Queries(secret, zone)
        self._roster = Roster(self._list_nodes)
        self._directory = Directory(
            parse_addresses(servers), credentials, self._roster.refresh_soon
        )
        self._open: dict[str, OpenPlacements] = {}  # by model
        self._clocks: defaultdict[str, RetentionClock] = defaultdict(RetentionClock)

    def invalidation_mark(self, model: str) -> str | None:
        """A value that changes whenever a version or adapter of `model` is invalidated or moved.

        It is None while no server is heard. Key a response cache by it. It never blocks.
        """
        model = self._roster.pool_of(model)
        if not any(link.heard_within(_HEARING_S) for link in self._directory.links_for(model)):
            return None
        registry = self._directory.view.registry
        record = registry.pools.get(model)
        return f"{registry.id:x}.{record.invalidated_at if record else 0}"

    def _attempts(self, model: str, place: PlaceRequest | None = None) -> Attempts:
        hurry = place is not None and bool(self._roster.nodes(model))
        hold = None
        if place and place.wait_ms:
            hold = Hold(place, lambda notice: self._enter_term(model, notice.term))
        return Attempts(self._directory, self._roster.pool_of(model), self._timeout_s, hurry, hold)

    def _placement(
        self, query: Query, answer: Answer | None, attempts: Attempts, span: "Span | None"
    ) -> Placement:
        request = query.place
        if answer:
            response = answer.place
            self._roster.meet(request, response)
            if response.retention_clock:
                self._clocks[request.model].hear(response.retention_clock, time.monotonic())
        else:
            response = self._place_blind(query, attempts)
        if span:
            describe_placement(span, request.prompt.length, response)
        opened, told = self._opened(request.model), attempts.asked if answer else []
        placement = Placement(request, response, lambda report: self._report(opened, report, told))
        opened.add(request.booking_id, placement, booked=bool(answer))
        if answer:
            self._enter_term(request.model, response.term)
            # Under overload, booking these would take the server's time from new requests.
            if opened.unbooked and time.monotonic() - opened.blind_at > _CALM_S:
                for earlier in opened.take_unbooked(_BOOKED_AT_ONCE):
                    earlier._enter_term(response.term)
        if opened.untold and (answer or opened.untold >= _TOLD_AT_ONCE):
            self._tell_degraded(request.model)
        return placement

    def _place_blind(self, query: Query, attempts: Attempts) -> PlaceResponse:
        request, now = query.place, time.monotonic()
        self._give_up(query, attempts)
        opened = self._open.get(request.model, _NONE_OPEN)
        blind = self._roster.fallback(request.model).place(request, opened.load, len(opened))
        if not blind:
            raise attempts.failure()
        blind.waited_ms = attempts.waited_ms
        self._add_retention(request.model, blind)
        opened = self._opened(request.model)
        if now - opened.blind_at > _QUIET_S:
            log.warning("placing %s by hashing: %s", request.model, attempts.failure())
        opened.count_blind(now)
        return blind

    def _opened(self, model: str) -> OpenPlacements:
        if model not in self._open:
            if not self._open:
                atexit.register(self._at_exit)
            self._open.setdefault(model, OpenPlacements())
        return self._open[model]

    def _enter_term(self, model: str, term: int) -> None:
        opened = self._opened(model)
        if opened.term != term:
            opened.term = term
            for earlier in opened.all(booked_only=True):
                earlier._enter_term(term)

    def _tell_degraded(self, model: str) -> None:
        if count := self._open[model].take_untold():
            self._send(BookingReport(model=model, degraded=count), [])

    def _add_retention(self, model: str, blind: PlaceResponse) -> None:
        """The plain reading of the servers' clock makes it an LRU. Our own may be wrong."""
        clock, now = self._clocks[model], time.monotonic()
        record = self._directory.view.registry.pools.get(self._roster.pool_of(model))
        clock.hear(record.retention_clock if record else 0, now)
        for target in (blind.target, blind.decode, *blind.fallbacks):
            node = self._roster.nodes(model).get(target.node)
            if node and node.engine.eviction == EVICTION_PRIORITY:
                target.retention = clock.read(now)

    def _give_up(self, query: Query, attempts: Attempts) -> None:
        """A server that did not answer in time may still have booked the request."""
        if not attempts.asked:
            return
        request = query.place
        report = BookingReport(
            model=request.model,
            booking_id=request.booking_id,
            finish={"failed": True, "cancelled": True},
        )
        self._send(report, attempts.asked)

    def _report(self, opened: OpenPlacements, report: BookingReport, told: list[Link]) -> None:
        kind, booking_id = report.WhichOneof("event"), report.booking_id
        booked = booking_id not in opened.unbooked
        if kind == "finish":
            opened.remove(booking_id)
        elif kind == "rebook":
            opened.move(booking_id, report.rebook.node)
        if booked:
            self._send(report, told)

    def _send(self, report: BookingReport, told: list[Link]) -> None:
        """`told` lists the servers that may hold the booking. Each of them hears of its finish."""
        report.model = self._roster.pool_of(report.model)
        try:
            best = self._directory.best_link(report.model)
        except SetupError:
            return  # the client is closed, and the lease will end the booking
        best.report(report)
        if report.HasField("finish"):
            for link in set(told) - {best}:
                link.report(report)
        elif best not in told:
            told.append(best)

    def _nodes(self, model: str | None) -> list[NodeStatus]:
        if not isinstance(model, str | None):
            raise InvalidRequestError(f"model must be a string, not {type(model).__name__}")
        return [read_status(status) for status in self._list_nodes(model).nodes]

    def _list_nodes(self, model: str | None) -> ListNodesResponse:
        request = ListNodesRequest(model=model)
        response = self._directory.list_nodes(request, max(self._timeout_s, _LIST_TIMEOUT_S))
        if model:
            self._roster.remember(model, list(response.nodes))
        return response

    def _at_exit(self) -> None:
        """The requests that are still open end with the process."""
        if self._directory.is_ours:
            for opened in list(self._open.values()):
                for placement in opened.all():
                    placement.cancel()
            self._close()

    def _close(self) -> None:
        atexit.unregister(self._at_exit)
        for model in list(self._open) if self._directory.is_ours else ():
            self._tell_degraded(model)
        self._roster.close()
        self._directory.close()
