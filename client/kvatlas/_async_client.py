"""The client for asyncio."""

import asyncio
from collections.abc import Coroutine, Generator, Iterable
from typing import Any, Self, Unpack

from kvatlas._attempts import Attempts
from kvatlas._base import ClientBase
from kvatlas._placement import Placement
from kvatlas._results import NodeStatus, Overlaps, Renewals, read_overlaps, read_renewals
from kvatlas.transport.mailbox import Mailbox
from kvatlas.transport.queries import OverlapOptions, PlaceOptions, Tokens
from kvatlas.transport.tracing import asking
from kvatlas_proto.v1.router_pb2 import Answer, Query


class _Placing(Coroutine[Any, Any, Placement]):
    """A coroutine that `async with` accepts too."""

    def __init__(self, placing: Coroutine[Any, Any, Placement]) -> None:
        self._placing = placing

    def __await__(self) -> Generator[Any, None, Placement]:
        return self._placing.__await__()

    def send(self, value: Any) -> Any:
        return self._placing.send(value)

    def throw(self, *error: Any) -> Any:
        return self._placing.throw(*error)

    def close(self) -> None:
        self._placing.close()

    async def __aenter__(self) -> Placement:
        self._placement = await self._placing
        return self._placement

    async def __aexit__(self, *error: object) -> None:
        self._placement.__exit__(*error)


class AsyncClient(ClientBase):
    """The twin of `Client`. Calls from all tasks travel in common batches."""

    _mailbox: Mailbox | None = None

    def place(self, model: str, tokens: Tokens, **options: Unpack[PlaceOptions]) -> _Placing:
        """See `Client.place`. Use it with `async with`, or `await` it and call `finish` later."""
        return _Placing(self._place(model, tokens, options))

    async def overlap(
        self, model: str, tokens: Tokens, **options: Unpack[OverlapOptions]
    ) -> Overlaps:
        """How much of a prompt each node has cached. Books nothing."""
        query = self._queries.overlap(model, tokens, options)
        attempts = self._attempts(model)
        with asking("kvatlas.overlap", model, query):
            if answer := await self._ask(query, attempts):
                return read_overlaps(answer.overlap)
            raise attempts.failure()

    async def renewals(self, model: str, held: Iterable[int]) -> Renewals:
        """Which marked prefixes to renew. `held` are `Placement.mark_ids` of finished requests."""
        query, attempts = self._queries.renewals(model, held), self._attempts(model)
        if answer := await self._ask(query, attempts):
            return read_renewals(model, answer.renewals)
        raise attempts.failure()

    async def nodes(self, model: str | None = None) -> list[NodeStatus]:
        """The nodes of one pool, or of all. A model that has none gives an empty list."""
        return await asyncio.to_thread(self._nodes, model)

    async def close(self) -> None:
        """Send the last reports and disconnect."""
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _place(self, model: str, tokens: Tokens, options: PlaceOptions) -> Placement:
        query = self._queries.place(model, tokens, options)
        attempts = self._attempts(model, query.place)
        with asking("kvatlas.place", model, query) as span:
            try:
                answer = await self._ask(query, attempts)
            except asyncio.CancelledError:
                self._give_up(query, attempts)
                raise
            return self._placement(query, answer, attempts, span)

    async def _ask(self, query: Query, attempts: Attempts) -> Answer | None:
        mailbox = self._mailbox
        if not mailbox or mailbox.loop is not asyncio.get_running_loop():
            mailbox = self._mailbox = Mailbox()
        for link, wait_s in attempts:
            if not link:
                await asyncio.sleep(wait_s)
            elif answer := attempts.judge(
                link, await mailbox.ask(link, query, wait_s, attempts.deadline, attempts.queue_wait)
            ):
                return answer
        return None
