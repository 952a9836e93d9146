"""A chosen node, and the reports that keep its booking true."""

import time
from collections.abc import Callable
from operator import index
from typing import Self

from kvatlas._results import Cost, Prestage, Target, read_comparison, read_miss, read_target
from kvatlas.transport.errors import InvalidRequestError, read_allowance
from kvatlas_core.fleet.miss import Comparison, Miss
from kvatlas_core.fleet.request import MARK_TOKENS, GaveWay, TokenCounts, sampled_keys
from kvatlas_core.tenants.quota import Allowance
from kvatlas_proto.v1.router_pb2 import BookingReport, PlaceRequest, PlaceResponse, Rebook


class Placement:
    """Where to send one request. Leaving a `with` block finishes its booking.

    Its methods queue a report and return at once, so async code calls them without `await`.
    """

    node: str
    endpoint: str
    dp_rank: int | None
    version: str
    cached_tokens: int  # what the engine is expected to report
    engine: str  # "vllm", "sglang" or "unknown"; empty if its agent could not ask
    headers: dict[str, str]  # to add to the engine's request
    fields: dict[str, str | int]  # to set in its JSON body
    waited_s: float  # how long it was queued
    cost: Cost | None  # with `costs=True`
    decode: Target | None  # with `pair=True`; the fields above then name the prefill node
    fallbacks: tuple[Target, ...]
    prestage: Prestage | None
    request_id: str  # under which `kvatlas requests` shows it
    miss: Miss | None  # on the chosen node; None if all is cached, or no server answered
    comparison: Comparison | None  # with `compared_turn`
    allowance: Allowance | None = None  # what its tenant has left, if it has settings
    gave_way: GaveWay | None = None  # with `rivals`, if one would do better; there is then no node
    degraded: bool  # chosen without knowing the caches, as when no server answers
    partial: bool  # chosen without the caches of a shard that did not answer

    def __init__(
        self, request: PlaceRequest, response: PlaceResponse, send: Callable[[BookingReport], None]
    ) -> None:
        self._aim(read_target(response.target, request))
        self.decode = read_target(response.decode, request) if request.pair else None
        self.fallbacks = tuple(read_target(target, request) for target in response.fallbacks)
        self.prestage = None
        if response.HasField("prestage"):
            hint = response.prestage
            self.prestage = Prestage(target=read_target(hint.target, request), tokens=hint.tokens)
        self.request_id = request.request_id or request.booking_id
        self.miss, self.comparison = read_miss(response), read_comparison(response)
        if response.HasField("allowance"):
            self.allowance = read_allowance(response.allowance)
        if response.HasField("gave_way"):
            way = response.gave_way
            self.gave_way = GaveWay(way.rival, way.version, way.score_ms / 1000, way.wait_ms / 1000)
        self.degraded = response.degraded
        self.partial = response.partial
        self.waited_s = response.waited_ms / 1000
        self._request = request
        self._term = response.term
        self._send = send
        self._placed_at = time.monotonic()
        self._decoding = self._finished = False

    @property
    def tenant(self) -> str:
        return self._request.tenant

    @property
    def mark_ids(self) -> list[int | None]:
        """For each of its `marks`, the prefix's id, or None if it is too short to be kept."""
        marks = self._request.marks
        keys = [None, *sampled_keys(self._request.prompt.keys)] if marks else []
        return [keys[min(mark.tokens // MARK_TOKENS, len(keys) - 1)] for mark in marks]

    def first_token(self, cached_tokens: int | None = None) -> None:
        """Prefill is over. `cached_tokens` is the engine's own count, if it is known."""
        count = _checked(cached_tokens)
        if not (self._decoding or self._finished):
            self._decoding = True
            elapsed_ms = (time.monotonic() - self._placed_at) * 1000
            self._report(first_token={"cached_tokens": count, "elapsed_ms": elapsed_ms})

    def finish(
        self,
        cached_tokens: int | None = None,
        *,
        output_tokens: int | None = None,
        usage: TokenCounts | None = None,
    ) -> None:
        """The request is over. Give the engine's count here if it came after the first token.

        From `output_tokens`, the length of the reply, the pool learns how fast its nodes decode.
        Its tenant is charged for those two and the prompt, or for `usage` if that is given.
        """
        self._finish(
            cached_tokens=_checked(cached_tokens),
            output_tokens=_checked(output_tokens, "output_tokens"),
            usage=_checked_usage(usage),
        )

    def fail(self, node: str | None = None, *, busy: bool = False) -> None:
        """Finish, saying that the node was at fault. A node that keeps failing is ejected.

        For a prefill and decode pair, `node` says which failed. By default that is the prefill node
        before the first token, and the decode node after it. `busy` says that the node's queue was
        full (HTTP 429 or 503), so it is only avoided briefly.
        """
        if node not in (None, self.node, self.decode and self.decode.node):
            raise InvalidRequestError(f"{node!r} is not a node of this placement")
        running = self.decode.node if self.decode and self._decoding else self.node
        self._finish(failed=not self._decoding, failed_node=node or running, busy=bool(busy))

    def cancel(self, *, usage: TokenCounts | None = None) -> None:
        """Finish, saying that no node was at fault: the caller left, or its request was invalid.

        Its tenant is charged for `usage`. Without that, nothing is charged before the first token.
        """
        self._finish(failed=not self._decoding, cancelled=True, usage=_checked_usage(usage))

    def fall_back(self, *, busy: bool = False) -> bool:
        """Move this placement to its next fallback, because its node failed. False if none.

        `busy` is as in `fail`.
        """
        if not self.fallbacks or self._finished:
            return False
        failed_node = self.node
        self._aim(self.fallbacks[0])
        self.fallbacks = self.fallbacks[1:]
        self._placed_at = time.monotonic()
        self._decoding = False
        self._rebook(failed_node, bool(busy))
        return True

    def skip_prefill(self) -> None:
        """Move a disaggregated request to its decode node, which then does the prefill itself."""
        if self.decode and self.decode.node == self.node:
            self.decode = None
        elif self.decode and not self._finished:
            self._aim(self.decode)
            self.decode, self.fallbacks = None, ()
            self._rebook()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if isinstance(kind, type) and not issubclass(kind, Exception):
            self.cancel()  # a cancelled task, an interrupt or an exit
        else:
            self._finish(failed=bool(kind) and not self._decoding)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.__exit__(*error)

    def __repr__(self) -> str:
        fields = ("node", "endpoint", "dp_rank", "cached_tokens", "degraded")
        return f"Placement({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"

    def _aim(self, target: Target) -> None:
        self.node, self.endpoint, self.dp_rank = target.node, target.endpoint, target.dp_rank
        self.version, self.cached_tokens = target.version, target.cached_tokens
        self.cost, self.engine = target.cost, target.engine
        self.headers, self.fields = target.headers, target.fields

    def _enter_term(self, term: int) -> None:
        """Book the request again in a new term, since the server has lost its booking."""
        if term != self._term:
            self._term = term
            self._rebook()

    def _extend_lease(self) -> None:
        if not self._finished:
            self._report(still_open=True)

    def _finish(self, **how: object) -> None:
        if not self._finished:
            self._finished = True
            self._report(finish=how)

    def _rebook(self, failed_node: str = "", busy: bool = False) -> None:
        if self._finished or self.gave_way:
            return
        rebook = Rebook(
            node=self.node,
            decode_node=self.decode.node if self.decode else "",
            prompt_tokens=self._request.prompt.length,
            cached_tokens=self.cached_tokens,
            decoding=self._decoding,
            lease_ms=self._request.lease_ms,
            session=self._request.session,
            failed_node=failed_node,
            busy=busy,
            stream=self._request.stream,
            tenant=self._request.tenant,
        )
        self._report(rebook=rebook)
        # Another thread finished it meanwhile, and that report may have overtaken the rebooking.
        if self._finished:
            self._report(finish={"cancelled": True})

    def _report(self, **event: object) -> None:
        request = self._request
        self._send(BookingReport(model=request.model, booking_id=request.booking_id, **event))  # type: ignore[arg-type]


def _checked_usage(usage: TokenCounts | None) -> dict[str, int | None] | None:
    return usage and {name: _checked(count, name) for name, count in usage._asdict().items()}


def _checked(count: int | None, name: str = "cached_tokens") -> int | None:
    try:
        if count is None or 0 <= (count := index(count)) < 2**32:
            return count
    except TypeError:
        pass
    raise InvalidRequestError(f"{name} is {count!r}, not a count of tokens")
