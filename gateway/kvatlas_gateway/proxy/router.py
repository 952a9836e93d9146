"""Carries a call to the node that it is placed on, and the response back."""

import asyncio
import logging
import time

from kvatlas_gateway.proxy.silence import Silence
from kvatlas_gateway.routing.answers import Answer, Relay
from kvatlas_gateway.routing.calls import Call
from kvatlas_gateway.routing.dispatcher import Dispatcher
from kvatlas_gateway.routing.engines import HTTP_FAILURES, outage
from kvatlas_gateway.routing.trips import Trip

_PREFILL_GRACE_S = 1.0  # once the answer is whole, the prefill node only owes its count

log = logging.getLogger("kvatlas.gateway")


class Router:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._engines = dispatcher.engines

    async def serve(self, call: Call, relay: Relay, *, keep: bool = False) -> Answer:
        """With `keep`, the answer has the whole completion even if it was streamed.

        Cancelling this closes the engines' connections and ends the booking.
        """
        trip = await self._travel(call, relay, keep)
        decode_failed = trip.target is not trip.placement and trip.culprit == trip.target.node
        if decode_failed and trip.may_run_again:
            # A placement has fallbacks only for prefill, so another decode node takes a new one.
            others = [
                n for n in self._dispatcher.catalog.nodes(call.pool) if n.node != trip.culprit
            ]
            if any(node.role == "decode" for node in others):
                self._dispatcher.metrics.count("retries", call.pool)
                trip = await self._travel(call, relay, keep, [node.node for node in others])
        if trip.error:
            raise trip.error
        return trip.answer

    async def _travel(
        self, call: Call, relay: Relay, keep: bool, nodes: list[str] | None = None
    ) -> Trip:
        with await self._dispatcher.place(call, nodes=nodes, keep=keep) as trip:
            while True:
                await self._attempt(trip, relay)
                if trip.error and trip.culprit:
                    log.warning("%s failed with status %d", trip.culprit, trip.error.status)
                if not trip.fall_back():
                    return trip

    async def _attempt(self, trip: Trip, relay: Relay) -> None:
        if trip.handover and trip.handover.at_once:
            await self._send_to_both(trip, relay)
            return
        if trip.handover:
            await self._prefill(trip)
        if not trip.error:
            await self._send(trip, relay)

    async def _send_to_both(self, trip: Trip, relay: Relay) -> None:
        """Each node would wait minutes for the other, so when one fails we hang up on both."""
        prefill = asyncio.create_task(self._prefill(trip))
        decode = asyncio.create_task(self._send(trip, relay))
        try:
            await asyncio.wait([prefill, decode], return_when=asyncio.FIRST_COMPLETED)
            if decode.done() or not trip.error:
                await decode
            if not trip.error:
                await asyncio.wait([prefill], timeout=_PREFILL_GRACE_S)
        finally:
            prefill.cancel()
            decode.cancel()
            await asyncio.gather(prefill, decode, return_exceptions=True)

    async def _prefill(self, trip: Trip) -> None:
        endpoint, headers, content = await self._dispatcher.work_on(trip.call, trip.prefill_request)
        try:
            async with self._engines.send(endpoint, trip.call.path, content, headers) as response:
                trip.prefilled(response.status, response.headers, await response.read())
        except HTTP_FAILURES as failure:
            trip.broke(outage(trip.placement.node, failure), trip.placement.node)

    async def _send(self, trip: Trip, relay: Relay) -> None:
        endpoint, headers, content = await self._dispatcher.work_on(trip.call, trip.request)
        sending = self._engines.send(endpoint, trip.call.path, content, headers, timed=False)
        silence = Silence(self._engines.timeout_s)
        try:
            async with silence, sending as response:
                trip.begin(response.status, response.headers)
                silence.since, read = time.monotonic(), response.content.readany
                while received := await read():
                    silence.since = None
                    if events := trip.feed(received):
                        await relay(trip.answer, events)
                    if trip.error:
                        return
                    silence.since = time.monotonic()
            trip.end()
        except HTTP_FAILURES as failure:
            error = outage(trip.target.node, failure)
            if silence.expired and not trip.call.streams:
                error.blameless = True  # a whole reply is silent for as long as it is generated
            trip.broke(error)
