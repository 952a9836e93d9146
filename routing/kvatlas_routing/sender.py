"""Carries one attempt's bytes to its node or its pair of nodes, and the response back."""

import asyncio
import time

from kvatlas_routing.engine_client import HTTP_FAILURES, EngineClient, outage
from kvatlas_routing.exchange import Exchange
from kvatlas_routing.lanes import Lanes
from kvatlas_routing.response import Relay
from kvatlas_routing.silence import Silence

_PREFILL_GRACE_S = 1.0  # once the response is whole, the prefill node only owes its count


class Sender:
    def __init__(self, engines: EngineClient, lanes: Lanes) -> None:
        self._engines = engines
        self._lanes = lanes

    async def attempt(self, exchange: Exchange, relay: Relay) -> None:
        """A failure is left in `exchange.error`. Cancelling this hangs up on the engines."""
        if exchange.transfer and exchange.transfer.concurrent:
            await self._send_to_both(exchange, relay)
            return
        if exchange.transfer:
            await self._prefill(exchange)
        if not exchange.error:
            await self._send(exchange, relay)

    async def _send_to_both(self, exchange: Exchange, relay: Relay) -> None:
        """Each node would wait minutes for the other, so when one fails we hang up on both."""
        prefill = asyncio.create_task(self._prefill(exchange))
        decode = asyncio.create_task(self._send(exchange, relay))
        try:
            await asyncio.wait([prefill, decode], return_when=asyncio.FIRST_COMPLETED)
            if decode.done() or not exchange.error:
                await decode
            if not exchange.error:
                await asyncio.wait([prefill], timeout=_PREFILL_GRACE_S)
        finally:
            prefill.cancel()
            decode.cancel()
            await asyncio.gather(prefill, decode, return_exceptions=True)

    async def _prefill(self, exchange: Exchange) -> None:
        request, node = exchange.request, exchange.placement.node
        endpoint, headers, content = await self._lanes.work_on(request, exchange.prefill_outbound)
        try:
            async with self._engines.send(endpoint, request.path, content, headers) as response:
                exchange.prefilled(response.status, response.headers, await response.read())
        except HTTP_FAILURES as failure:
            exchange.fail(outage(node, failure), node)

    async def _send(self, exchange: Exchange, relay: Relay) -> None:
        request = exchange.request
        endpoint, headers, content = await self._lanes.work_on(request, exchange.outbound)
        sending = self._engines.send(endpoint, request.path, content, headers, timed=False)
        silence = Silence(self._engines.timeout_s)
        try:
            async with silence, sending as response:
                exchange.begin(response.status, response.headers)
                silence.since, read = time.monotonic(), response.content.readany
                while received := await read():
                    silence.since = None
                    if events := exchange.feed(received):
                        await relay(exchange.response, events)
                    if exchange.error:
                        return
                    silence.since = time.monotonic()
            exchange.end()
        except HTTP_FAILURES as failure:
            error = outage(exchange.target.node, failure)
            if silence.expired and not request.streams:
                error.blameless = True  # a whole reply is silent for as long as it is generated
            exchange.fail(error)
