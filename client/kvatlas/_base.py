"""All that `Client` and `AsyncClient` do, except waiting for an answer."""

import atexit
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from kvatlas._attempts import Attempts
from kvatlas._directory import HEARING_S, Directory
from kvatlas._fallback import place_by_hashing
from kvatlas._open import OpenPlacements
from kvatlas._own_limits import OwnLimits
from kvatlas._placement import Placement
from kvatlas._results import NodeStatus, read_status
from kvatlas.node_list import NodeList
from kvatlas.transport.channels import parse_addresses
from kvatlas.transport.credentials import (
    Credentials,
    call_metadata,
    channel_credentials,
    key_secret,
)
from kvatlas.transport.errors import InvalidRequestError, SetupError
from kvatlas.transport.link import Link
from kvatlas.transport.parts import digest_parts
from kvatlas.transport.queries import Queries
from kvatlas.transport.queue_wait import QueueWait
from kvatlas.transport.tracing import describe_placement
from kvatlas_core.clock import RetentionClock
from kvatlas_core.fleet.request import PromptParts
from kvatlas_core.keys import root_seed
from kvatlas_core.placement.settings import Settings
from kvatlas_proto.v1.registry_pb2 import PoolRecord
from kvatlas_proto.v1.router_pb2 import (
    Answer,
    BookingReport,
    ListNodesRequest,
    PlaceRequest,
    PlaceResponse,
    Query,
)

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_LIST_TIMEOUT_S = 5.0
# Degraded placements are booked with a server only after this long without a new one.
_CALM_S = 0.25
_QUIET_S = 10.0  # a degraded placement is logged only after this long without one
_BOOKED_AT_ONCE = 32
_REPORTED_AT_ONCE = 100
_NONE_OPEN = OpenPlacements()

log = logging.getLogger("kvatlas")


class ClientBase:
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
        self._secret, self._queries = secret, Queries(secret, zone)
        self._directory = Directory(parse_addresses(servers), credentials)
        self._node_list = self._directory.node_list
        self._open: dict[str, OpenPlacements] = {}  # by model
        self._own_limits = OwnLimits()
        self._clocks: defaultdict[str, RetentionClock] = defaultdict(RetentionClock)

    def invalidation_mark(self, model: str) -> str | None:
        """A value that changes whenever a version or adapter of `model` is invalidated or moved.

        It is None while no server is heard. Key a response cache by it. It never blocks.
        """
        model = self._node_list.pool_of(model)
        if not any(link.heard_within(HEARING_S) for link in self._directory.links_for(model)):
            return None
        registry = self._directory.view.registry
        record = registry.pools.get(model)
        return f"{registry.id:x}.{record.invalidated_at if record else 0}"

    def digest_parts(
        self,
        system: object,
        tools: Sequence[object],
        messages: Sequence[object],
        *,
        first_message: int = 0,
        salt: str | None = None,
    ) -> PromptParts:
        """Keyed digests of a conversation's parts, which are JSON values, for `place`.

        `first_message` is the number that a miss is to give the first of `messages`.
        """
        try:
            seed = root_seed(None, salt, self._secret)
            return digest_parts(seed, system, tools, messages, first_message)
        except (TypeError, UnicodeError) as error:
            raise InvalidRequestError(f"the parts must be JSON values: {error}") from None

    def extend_leases(self) -> None:
        """Keep the bookings of long replies. Call it more often than their leases last."""
        for opened in list(self._open.values()):
            for placement in opened.all(booked_only=True):
                placement._extend_lease()

    def watch_nodes(self) -> NodeList:
        """Connect, and return the list that the servers keep up to date. Not a public API."""
        self._directory.links_for("")
        return self._node_list

    def _attempts(self, model: str, place: PlaceRequest | None = None) -> Attempts:
        pool = self._node_list.pool_of(model)
        hurry = place is not None and pool in self._node_list.pools
        queue_wait = None
        if place and place.wait_ms:
            queue_wait = QueueWait(place, lambda notice: self._enter_term(model, notice.term))
        return Attempts(self._directory, pool, self._timeout_s, hurry, queue_wait)

    def _placement(
        self, query: Query, answer: Answer | None, attempts: Attempts, span: "Span | None"
    ) -> Placement:
        request = query.place
        if answer:
            response = answer.place
            if request.tenant and response.HasField("allowance"):
                self._own_limits.hear(request, response)
            if response.retention_clock:
                self._clocks[request.model].hear(response.retention_clock, time.monotonic())
        else:
            response = self._place_degraded(query, attempts)
        if span:
            describe_placement(span, request.prompt.length, response)
        opened, told = self._opened(request.model), attempts.asked if answer else []
        placement = Placement(request, response, partial(self._report, request, opened, told))
        opened.add(request.booking_id, placement, booked=bool(answer))
        if answer:
            self._enter_term(request.model, response.term)
            # Degraded placements are booked only once things are calm. Under overload, booking them
            # would take the server's time from new requests.
            if opened.unbooked and time.monotonic() - opened.degraded_at > _CALM_S:
                for earlier in opened.take_unbooked(_BOOKED_AT_ONCE):
                    earlier._enter_term(response.term)
        if opened.unreported and (answer or opened.unreported >= _REPORTED_AT_ONCE):
            self._report_degraded(request.model)
        return placement

    def _place_degraded(self, query: Query, attempts: Attempts) -> PlaceResponse:
        """Choose a node without a server."""
        request, now = query.place, time.monotonic()
        self._give_up(query, attempts)
        opened, response = self._open.get(request.model, _NONE_OPEN), None
        if pool := self._node_list.pools.get(self._node_list.pool_of(request.model)):
            retention = self._read_clock(request.model, now)
            response = place_by_hashing(pool, request, opened.load, len(opened), retention)
        if not response:
            raise attempts.failure()
        if request.tenant in self._node_list.tenants and not attempts.waited_ms:
            self._keep_to_limits(request, opened)
        response.waited_ms = attempts.waited_ms
        opened = self._opened(request.model)
        if now - opened.degraded_at > _QUIET_S:
            log.warning("placing %s by hashing: %s", request.model, attempts.failure())
        opened.count_degraded(now)
        return response

    def _keep_to_limits(self, request: PlaceRequest, opened: OpenPlacements) -> None:
        pool, limits = self._node_list.pool_of(request.model), self._node_list.tenants
        listed = self._node_list.pools.get(pool)
        settings = (self._directory.view.registry.pools.get(pool) or PoolRecord()).settings
        chosen = settings if settings.HasField("cached_token_fraction") else Settings()
        if own := limits.get(request.tenant):
            placements = opened.all() if own.max_concurrent else ()
            self._own_limits.admit(
                request,
                own,
                {pool, *(listed.served_names if listed else ())},
                sum(each.tenant == request.tenant for each in placements),
                chosen.cached_token_fraction,
            )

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

    def _report_degraded(self, model: str) -> None:
        if count := self._open[model].take_unreported():
            self._send(BookingReport(model=model, degraded=count), [])

    def _read_clock(self, model: str, now: float) -> int:
        """The servers' retention clock, which as a priority makes an engine evict in LRU order."""
        clock = self._clocks[model]
        record = self._directory.view.registry.pools.get(self._node_list.pool_of(model))
        clock.hear(record.retention_clock if record else 0, now)
        return clock.read(now)

    def _give_up(self, query: Query, attempts: Attempts) -> None:
        """Cancel the request on every server that was asked, since one may have booked it late."""
        if not attempts.asked:
            return
        request = query.place
        report = BookingReport(
            model=request.model,
            booking_id=request.booking_id,
            finish={"failed": True, "cancelled": True},
        )
        self._send(report, attempts.asked)

    def _report(
        self, request: PlaceRequest, opened: OpenPlacements, told: list[Link], report: BookingReport
    ) -> None:
        kind, booking_id = report.WhichOneof("event"), report.booking_id
        booked = booking_id not in opened.unbooked
        if kind == "finish":
            opened.remove(booking_id)
            if request.tenant and not booked:
                self._own_limits.charge_output(request, report.finish)
        elif kind == "rebook":
            opened.move(booking_id, report.rebook.node)
        if booked:
            self._send(report, told)

    def _send(self, report: BookingReport, told: list[Link]) -> None:
        """Send a report.

        A finish also goes to all of `told`, the servers that may hold the booking.
        """
        report.model = self._node_list.pool_of(report.model)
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
        timeout_s = max(self._timeout_s, _LIST_TIMEOUT_S)
        response = self._directory.list_nodes(ListNodesRequest(model=model), timeout_s)
        self._node_list.block_for_first()  # so that these nodes can be used without a server
        return [read_status(status) for status in response.nodes]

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
            self._report_degraded(model)
        self._directory.close()
